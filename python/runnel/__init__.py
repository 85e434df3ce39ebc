"""Runs Liquid AI's LFM models in this process, with the requests and responses of `runnel serve`.

with runnel.Model("LiquidAI/LFM2.5-350M-GGUF") as model:
    response = model.chat([{"role": "user", "content": "Why is the sky blue?"}])
    print(response["choices"][0]["message"]["content"])
"""

from runnel._library import Error, library
from runnel._model import Model

__all__ = ["Error", "Model", "__version__"]
__version__: str = library.runnel_version().decode()
