INIT = """
def fill(module):
    if isinstance(module, nn.Linear):
        nn.init.constant_(module.weight, 0.25)
"""
