"""What `import torchrl` finds under `python -m canter.torchrl`. It puts canter's table in its own place."""

import sys

from canter.torchrl.importer import serve

sys.modules[__name__] = serve(__name__)
