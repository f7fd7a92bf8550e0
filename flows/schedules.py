"""A config's cron lines, as Prefect reads them."""

from pathlib import Path

from prefect.client.schemas.schedules import CronSchedule

from ctrflow.config.operations import ScheduleConfig
from ctrflow.errors import InputError, quote
from ctrflow.flows.catalogue import FLOWS


def schedules_of(section: ScheduleConfig, path: Path) -> dict[str, CronSchedule]:
    """Map each scheduled flow's name to its schedule. `path` names the config in the error for a bad line."""
    schedules = {}
    for flow, cron in ((flow, cron) for flow in FLOWS if (cron := section.of(flow))):
        try:
            schedules[flow] = CronSchedule(cron=cron, timezone=section.timezone)
        except ValueError:
            raise InputError(
                f"{path}: the schedule of {flow}, {quote(cron)}, is no cron line. "
                'Give the minute, hour, day, month and weekday, such as "0 3 * * *".'
            ) from None
    return schedules
