"""Where else a run's metrics go."""

from typing import Literal

from sapwood.manifest.section import Section


class Tracker(Section):
    name: Literal["tensorboard", "wandb", "mlflow"]
    """The tracker."""


Trackers = list[Tracker]
