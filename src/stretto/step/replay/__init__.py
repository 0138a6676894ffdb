"""`replay=True`: the ordinary step, recorded once for each shape of batch and checked for what that would leave out."""
