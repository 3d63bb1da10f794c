from .agents.training.dataset import dataset as dataset
from .agents.training.loop import train as train
from .errors import Error as Error
from .errors import ScheduleError as ScheduleError
from .graph.calls import report as report
from .graph.training import operators as operators
from .ir.workload import Graph as Graph
from .ir.workload import Workload as Workload
from .measure.builder import Builder as Builder
from .measure.runner import Runner as Runner
from .runtime.kernel import Kernel as Kernel
from .tuning.by_hand import build as build
from .tuning.saved import load as load
from .tuning.tune import tune as tune

__version__: str
