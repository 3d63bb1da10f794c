"""One workload's trials, in memory and in the store: which are a search's own, and which are worth storing."""

import json
from collections.abc import Iterable

from rlsched.ir.workload import Workload
from rlsched.measure.records import Finder, Record, Records
from rlsched.measure.stalls import Stalled

UNKNOWN_FINDER = "an earlier search"


class Trials:
    """`own` holds the finder's trials by their code, and `others` the kernels of other finders that worked.

    A search sees only its own trials, so it proceeds as it would with an empty store. With no finder, or one with an
    empty key, all stored trials are its own.
    """

    def __init__(self, workload: Workload, setting: str, records: Records | None, finder: Finder | None) -> None:
        self._key, self._records, self._finder = (workload, setting), records, finder
        stored = [r for r in records.find(*self._key) if not (r.failure and r.failure.may_pass)] if records else []
        credits = records.finders(*self._key) if records else []
        mine = {code: by.name for code, by in credits if finder and by.key == finder.key}
        self._names = {code: by.name for code, by in reversed(credits)} | mine
        own = [record for record in stored if not (finder and finder.key) or record.code in mine]
        # If no stored kernel worked, the machine is a likelier cause than the kernels, so they are measured again.
        self.own = {record.code: record for record in own} if any(record.latency for record in own) else {}
        self.others = {record.code: record for record in stored if record.latency and record.code not in self.own}

    def found_by(self, record: Record) -> str:
        return self._names.get(record.code, UNKNOWN_FINDER)

    def adopt(self, trace: str) -> bool:
        """Take over the trials that name no finder, if they hold this trace, which is the finder's first proposal.

        Such trials come from training or from an older release, and the same search would only repeat them.
        """
        unnamed = {code: record for code, record in self.others.items() if code not in self._names}
        if not (self._finder and self._records and any(json.dumps(r.trace) == trace for r in unnamed.values())):
            return False
        self._records.credit(*self._key, list(unnamed), self._finder._replace(name=UNKNOWN_FINDER))
        self.own |= {code: self.others.pop(code) for code in unnamed}
        return True

    def add(self, record: Record) -> None:
        earlier = self.others.pop(record.code, None)
        if earlier and record.latency:
            record = record._replace(retimed=earlier.retimed)
        self.own[record.code] = record
        if self._finder:
            self._names[record.code] = self._finder.name
        is_spoiled = record.failure and (record.failure.was_killed or (earlier and record.failure.may_pass))
        if self._records and not is_spoiled and not isinstance(record.latency, Stalled):
            self._records.add(*self._key, record, self._finder)

    def revise(self, records: Iterable[Record]) -> None:
        """Take new latencies. A trial whose first timing stalled is stored with its first steady one."""
        revised = []
        for record in records:
            if isinstance(self.own[record.code].latency, Stalled):
                self.add(record)
            else:
                self.own[record.code] = record
                revised.append(record)
        if self._records and revised:
            self._records.revise(*self._key, revised)

    def replace(self, record: Record) -> None:
        """Replace a record in memory, and leave the store unchanged."""
        (self.own if record.code in self.own else self.others)[record.code] = record

    def mark_winner(self, winner: Record, latency: float, is_steady: bool) -> Record:
        """Mark the winner of a re-timing. The mark is stored only if `is_steady`: no shortlisted timing stalled."""
        if isinstance(winner.latency, Stalled) and is_steady:
            self.revise([winner := winner._replace(latency=latency)])
        for record in [record for record in (*self.own.values(), *self.others.values()) if record.retimed]:
            self.replace(record._replace(retimed=None))
        self.replace(winner := winner._replace(retimed=float(latency)))
        if self._records and is_steady:
            self._records.mark_winner(*self._key, winner.code, latency)
        return winner
