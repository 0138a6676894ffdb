from types import ModuleType

from tests.test_docs import BLOCK, ROOT


def run_page(name):
    """Run the program on a how-to page, and return it as a module."""
    module = ModuleType(name)
    exec(BLOCK.search((ROOT / "docs" / "how-to" / f"{name}.md").read_text("utf-8"))["code"], vars(module))
    return module
