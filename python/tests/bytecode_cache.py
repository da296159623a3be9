"""Imported first, this lets Python keep what it compiles, even on a machine that is set not to.

Otherwise each test that starts an interpreter would compile PyTorch and transformers again.
"""

import os
import sys

sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
