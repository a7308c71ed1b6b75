from drillyard.envs.devops import Devops, Fault

LEFT_IN_MAINTENANCE = Fault(
    id="left_in_maintenance",
    error_type="MaintenanceError",
    setup="touch {name}.flag",
    check="[ ! -e {name}.flag ]",
    messages=(
        "'{name}.flag' keeps the site offline",
        "maintenance mode is on, because of '{name}.flag'",
        "no traffic is served while '{name}.flag' exists",
        "somebody forgot '{name}.flag' after the upgrade",
    ),
    fix="rm {name}.flag",
)


class MyDevops(Devops):
    faults = (*Devops.faults, LEFT_IN_MAINTENANCE)
