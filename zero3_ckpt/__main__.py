import sys

from zero3_ckpt.diagnostics._cli import main

sys.exit(main())
