"""A run's TensorBoard events."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from rlsched.agents.training.runs import Run
from rlsched.errors import Error

# The HParams tab shows the latest value of each beside the settings.
_METRICS = ("held_out/greedy_share", "cost_model/held_out_top1_regret", "measured/reward", "ppo/predicted_reward")


class Board:
    """The step is seconds of training."""

    def __init__(self, run: Run, learning: float) -> None:
        self._run = run
        chosen = {
            "mode": run.mode,
            "seed": run.seed,
            "from_random": run.from_random,
            "learning": learning,
            **dataclasses.asdict(run.settings),
        }
        with self._explained():
            self._writer = SummaryWriter(str(run.folder), flush_secs=5)
            # `add_hparams` would put them in a run of their own, apart from the curves.
            for summary in hparams(chosen, dict.fromkeys(map(self._tag, _METRICS), 0)):
                self._writer._get_file_writer().add_summary(summary)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "put that right, and resume"
            raise Error(
                f"cannot write TensorBoard's events in {self._run.folder}: {error.strerror}; {remedy}"
            ) from error

    def _tag(self, tag: str) -> str:
        """With nothing held out, the curves come from training workloads, and their tags say so."""
        return tag if self._run.held_out else tag.replace("held_out", "training_set")

    def log(self, figures: Mapping[str, float], nests: Mapping[str, str]) -> None:
        step = int(self._run.seconds)
        with self._explained():
            for tag, figure in figures.items():
                self._writer.add_scalar(self._tag(tag), figure, step)
            for number, (name, nest) in enumerate(nests.items()):
                block = "\n".join("    " + line for line in f"{name}\n\n{nest}".splitlines())
                self._writer.add_text(f"best_schedule/{number}", block, step)

    def close(self) -> None:
        with self._explained():
            self._writer.close()
