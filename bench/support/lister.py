"""Opens a model through the daemon, and prints how many tensors it lists. Usage: lister.py <ticket>"""

import json
import sys

from tensorswap._connect import connect
from tensorswap._model import Model

bridge = connect()
_, tensors = Model(bridge, sys.argv[1]).list()
print(json.dumps({"tensors": len(tensors)}))
bridge.close()
