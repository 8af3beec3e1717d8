"""Each installed backend's state on this machine."""

from collections.abc import Mapping

from hostler.backends.registry import Plugins, describe_exception
from hostler.planning.diagnosis import remedy_for
from hostler_sdk import Hardware
from hostler_sdk.v1 import manager_pb2 as pb


def backend_statuses(
    plugins: Plugins, hardware: Hardware, start_failures: Mapping[str, str]
) -> pb.ListBackendsResponse:
    statuses = [
        pb.BackendStatus(
            name=name, state="broken", reason=why, remedy="Mend, reinstall or remove it."
        )
        for name, why in plugins.broken.items()
    ]
    for backend in plugins.backends:
        status = pb.BackendStatus(name=backend.name, state="ready", description=backend.description)
        if environment := plugins.environments.get(backend.name):
            status.environment = str(environment.folder)
        try:
            if skip := backend.check(hardware):
                status.state = "unavailable"
                status.reason = skip.reason
                status.remedy = skip.remedy
            elif why := start_failures.get(backend.name):
                status.state = "broken"
                status.reason = why
                status.remedy = remedy_for(backend.name, why)
            elif staleness := plugins.staleness(backend.name):
                status.remedy = staleness
            else:
                status.remedy = plugins.with_its_pip(backend.name, backend.advice(hardware))
        except Exception as error:
            status.state = "broken"
            status.reason = describe_exception(error)
        statuses.append(status)
    return pb.ListBackendsResponse(backends=sorted(statuses, key=lambda status: status.name))
