"""`kapitsad`, but every cycle drafts and verifies 16 rows a member. The budget would soon rest a random drafter."""

from kapitsad.cli import main
from kapitsad.scheduler.config import EngineConfig

if __name__ == "__main__":
    init = EngineConfig.__init__
    EngineConfig.__init__ = lambda self, *args, **fields: init(self, *args, **fields | {"forced_rows": 16})
    main()
