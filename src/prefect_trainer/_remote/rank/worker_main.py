"""What multiprocessing runs in a spawned worker, in place of the script that a callable came from."""

from prefect_trainer._remote.rank import modules as _modules

if __name__ == "__mp_main__":
    _modules.load()
    globals().update({name: value for name, value in _modules.namespace("__main__").items() if name != "__name__"})
