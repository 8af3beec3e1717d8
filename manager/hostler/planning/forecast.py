"""Before a download: what it will take, which backend will run it, and whether that fits here."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import errors as hub_errors

from hostler.catalog.catalog import Catalog
from hostler.catalog.downloads.fetching import Listing, list_files
from hostler.catalog.downloads.library import ShortName, Source
from hostler.catalog.downloads.preview import preview
from hostler.catalog.downloads.sources import HubSource, UrlSource
from hostler.catalog.downloads.transfer import Progress
from hostler.catalog.models.config_reader import config_of
from hostler.catalog.models.inspection import describe
from hostler.common.own_files import size_of
from hostler.common.units import format_bytes
from hostler.planning import sizing
from hostler.planning.order import Candidate
from hostler.planning.planner import Plan, make_plan
from hostler.planning.reports import failure_message, skipped_in
from hostler_sdk import Hardware, HostlerError, ModelFacts
from hostler_sdk.v1 import manager_pb2 as pb

_OVERRIDE = "To download it all the same, as for another machine, use hostler pull --force."


@dataclass(frozen=True)
class Forecast:
    listing: Listing
    facts: ModelFacts  # its paths lead nowhere
    plan: Plan

    @property
    def first(self) -> Candidate | None:
        """The backend that will run it, after any install."""
        return next(
            iter(self.plan.installable if self.plan.installs else self.plan.candidates), None
        )

    def summary(self, hardware: Hardware) -> str:
        download = format_bytes(self.listing.bytes_to_download)
        text = f"{self.listing.origin} ({describe(self.facts)}): {download} to download."
        if self.first is None:
            return text
        attempt = self.first.best
        text += f" It will run on {self.first.backend.name}"
        if attempt.ram_bytes:
            text += f", in about {format_bytes(attempt.ram_bytes)} of RAM"
        if attempt.vram_bytes:
            text += f" and {format_bytes(attempt.vram_bytes)} of VRAM"
        if attempt.ram_bytes and self.facts.task == "generate":
            text += f" with {attempt.context_size} tokens of context"
        if attempt.ram_bytes > hardware.free_ram_bytes:
            text += f". Only {format_bytes(hardware.free_ram_bytes)} is free now"
        return f"{text}."


class Forecaster:
    def __init__(self, catalog: Catalog, hardware: Hardware, tell: Callable[[str], None]) -> None:
        self._catalog, self._tell = catalog, tell
        self._backends = catalog.plugins.backends
        self.hardware = hardware
        # What is loaded now will not be for ever.
        gpus = tuple(replace(gpu, free_bytes=gpu.total_bytes) for gpu in hardware.gpus)
        self._idle_machine = replace(hardware, free_ram_bytes=hardware.total_ram_bytes, gpus=gpus)

    def listing(self, source: Source, progress: Progress) -> Listing:
        """Of whatever the source means, with no thought of whether it can run."""
        return next(self._listings(source, progress))

    def forecast(self, source: Source, progress: Progress) -> Forecast:
        """For a short name, that of the best quantisation that fits; if none does, of the last."""
        for listing in self._listings(source, progress):
            forecast = self._forecast_for(source.name, listing, progress)
            if forecast.first is not None:
                break
        return forecast

    def checked(self, source: Source, progress: Progress) -> Forecast:
        """Refuses what nothing can run, or the disk cannot hold."""
        if isinstance(source, ShortName):
            self._check_size(source)
        forecast = self.forecast(source, progress)
        if forecast.first is None:
            report = pb.LoadReport(
                model=source.name,
                description=describe(forecast.facts),
                attempts=skipped_in(forecast.plan),
            )
            remedy = self._smaller_that_fits(source, forecast, progress)
            lines = [failure_message(report, "run", remedy), f"Nothing was downloaded. {_OVERRIDE}"]
            raise HostlerError("model_load_failed", "\n".join(lines), report=report)
        if problem := self.disk_problem(source, forecast):
            raise HostlerError("invalid_request", f"Cannot pull {source.name}. {problem}")
        return forecast

    def disk_problem(self, source: Source, forecast: Forecast) -> str:
        folder = self._catalog.folder
        free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free
        arrived = size_of(self._catalog.store.staging(source.name).files())
        if (needed := forecast.listing.bytes_to_download - arrived) <= free:
            return ""
        return (
            f"It needs {format_bytes(needed)}, and the disk of {folder} has {format_bytes(free)} "
            "free. Free some space, as with hostler cache prune, or choose another with --models."
        )

    def _smaller_that_fits(self, source: Source, refused: Forecast, progress: Progress) -> str:
        if not isinstance(source, HubSource) or source.tag or refused.listing.model != ".":
            return ""
        smaller = replace(refused.listing, settings={"quantization": sizing.USUAL.lower()})
        if self._forecast_for(source.name, smaller, progress).first is None:
            return ""
        return f"A smaller quantisation fits: hostler pull {source.name}:{sizing.USUAL}"

    def _check_size(self, source: ShortName) -> None:
        """One that is far too large needs no word from the Hub, which may ask for a token first."""
        least = sizing.weight_bytes(source.model.parameters, [*sizing.BITS][-1])
        vram = sizing.memory_beside_the_ram(self.hardware)
        if least > (memory := self.hardware.total_ram_bytes + vram) and not source.quantization:
            raise HostlerError(
                "model_load_failed",
                f"{source.name} needs at least {format_bytes(least)} of memory, and this machine "
                f"has {format_bytes(memory)}. hostler search lists what fits. {_OVERRIDE}",
            )

    def _forecast_for(self, name: str, listing: Listing, progress: Progress) -> Forecast:
        plugins = self._catalog.plugins
        config = config_of(listing.settings, Path(name), plugins)
        if config.error:
            problem = config.error.removeprefix(f"{name}:1: ")
            raise HostlerError("invalid_request", f"Cannot pull {name}: {problem}")
        try:
            with preview(listing, self._backends, progress) as facts:
                plan = make_plan(facts, config.load, plugins, self._idle_machine)
        except HostlerError as error:
            if error.code != "model_invalid":
                raise
            raise HostlerError(error.code, f"Cannot pull {name}: {error.message}") from None
        return Forecast(listing, facts, plan)

    def _listings(self, source: Source, progress: Progress) -> Iterator[Listing]:
        """Best first. Only a short name has several: a named repository is never swapped."""
        if isinstance(source, HubSource | UrlSource):
            yield list_files(source, self._backends, progress)
            return
        model, has_a_gguf = source.model, False
        quantizations = [source.quantization] if source.quantization else self._suitable(source)
        for quantization in quantizations if model.gguf else ():
            try:
                ready = source.in_repository(model.gguf, quantization)
                listing = list_files(ready, self._backends, progress)
                listing.read_starts({listing.model: 1}, progress)  # a gated one lists its files too
                yield listing
                has_a_gguf = True
            except HostlerError:  # it lacks that quantisation
                continue
            except hub_errors.OfflineModeIsEnabled:
                break
            except hub_errors.HfHubHTTPError as error:
                if error.response.status_code not in (401, 403, 404):
                    raise
                break
        if has_a_gguf:
            return
        if model.gguf:
            self._tell(f"{model.gguf} cannot be had, so the maker's weights are used.")
        is_left_whole = "chat" not in model.abilities and not source.quantization
        for quantization in [""] if is_left_whole else quantizations:
            original = source.in_repository(model.repository, quantization)
            yield list_files(original, self._backends, progress)

    def _suitable(self, source: ShortName) -> list[str]:
        fitting = sizing.quantizations_that_fit(source.model.parameters, self.hardware)
        return fitting or [sizing.USUAL]
