"""What the sessions of a folder and of a snapshot share."""

from stateward_adapters.stores.custody import Custody
from stateward_adapters.stores.pacing import Pacer
from stateward_adapters.stores.protocol import Pace, StoreSpec


class CustodySession:
    """A session that scans a store with no transactions. It has a `custody` unless the trial has its own copy."""

    def __init__(self, spec: StoreSpec, custody: Custody | None) -> None:
        self._spec = spec
        self._custody = custody
        self._pacer = Pacer(spec.isolation)

    @property
    def pace(self) -> Pace:
        return self._pacer.pace

    def hold(self, *, graded: bool) -> None:
        if self._custody is not None:
            self._custody.hold(graded=graded)

    def writing(self) -> bool:
        return False

    def close(self) -> None:
        if self._custody is not None:
            self._custody.close()
