"""In a source checkout, ops/ and codegen/ lie beside symfx/: put them on the package's path."""

from pathlib import Path

import symfx

_package = Path(__file__).parent
if not (_package / "ops").is_dir():
    symfx.__path__.append(str(_package.parent))
