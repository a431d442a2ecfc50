"""Find the graphs of a folder that generate text together, and load them as a client does."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwright.graph.bundle import Bundle, stem_of
from qwright.runtime.decoding import Decoding
from qwright.runtime.generation import Client, Generation, Interface, Run, can_generate
from qwright.runtime.holding_back import spread
from qwright.runtime.readers.options import find_beside, read_config, read_json
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed, Session
from qwright.runtime.signature import Signature

# By optimum's names: the graph for the prompt, and that for each later token.
_DECODERS = (
    ("decoder_model_merged", "decoder_model_merged"),
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model", "decoder_model"),
)
_STEPS_RECORDED = 4  # of each text


@dataclass(frozen=True)
class Route:
    """One way for a client to generate: with a merged decoder, or with two."""

    encoder: str | None
    first: str
    later: str
    generation: Generation

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.encoder, self.first, self.later))))

    def client(self, load: Callable[[str], Run]) -> Client:
        runs = {file: load(file) for file in self.files}
        return Client(runs.get(self.encoder or ""), runs[self.first], runs[self.later])


def loader(path_of: Callable[[str], Path], threads: int = 0) -> Callable[[str], Run]:
    # Sessions take turns, so the idle ones' threads must not spin.
    return lambda file: Session(path_of(file), optimized=True, threads=threads, spins=False).run


def routes_of(bundle: Bundle) -> list[Route]:
    """Return the one that clients prefer first, and none if the model does not generate."""
    files = {stem_of(file).rpartition("/")[2]: file for file in bundle.graphs}
    if len(files) < len(bundle.graphs):
        return []
    encoder = files.get("encoder_model")
    pairs = [(files[a], files[b]) for a, b in _DECODERS if a in files and b in files]
    if not pairs and len(files) == 1:
        pairs = [(file, file) for file in files.values()]
    interface = functools.cache(lambda file: Interface.of(bundle.graphs[file].load()))
    routes: dict[str, Route] = {}
    for first, later in pairs:
        a, b = interface(first), interface(later)
        if a and b and first not in routes and _can_generate(a, b, has_encoder=bool(encoder)):
            config = generation_config(bundle.root / first)
            signature = Signature.of(bundle.graphs[encoder].load()) if encoder else None
            decoding = Decoding.of(config, has_encoder=bool(encoder))
            routes[first] = Route(encoder, first, later, Generation(a, b, decoding, signature))
    return list(routes.values())


def _can_generate(first: Interface, later: Interface, *, has_encoder: bool) -> bool:
    """Without an encoder or a cache, a model may as well be a masked language model."""
    return can_generate(first, has_encoder=has_encoder) and (has_encoder or bool(later.cache))


def generation_config(decoder: Path) -> dict[str, Any]:
    """Return config.json, overlaid with what genai_config.json and generation_config.json set."""

    def read(file: str) -> dict[str, Any]:
        path = find_beside(file, decoder.parent)
        return read_json(path, "a config") if path else {}

    model, genai = read_config(decoder.parent), read("genai_config.json").get("model")
    layers = model.get("decoder"), model, genai, read("generation_config.json")
    # In config.json, max_length is mostly transformers' old default of 20.
    return {
        key: value
        for layer in layers
        if isinstance(layer, dict)
        for key, value in layer.items()
        if value is not None and (key != "max_length" or layer is layers[-1])
    }


def recorded_feeds(
    routes: Sequence[Route], load: Callable[[str], Run], texts: Sequence[tuple[Feed, int]]
) -> Mapping[str, Sequence[Feed]]:
    """Return real feeds for each graph, from following texts with prompts of these lengths."""
    feeds: dict[str, list[Sequence[Feed]]] = defaultdict(list)
    for route in routes:
        seen: dict[str, list[Feed]] = {file: [] for file in route.files if file not in feeds}
        client = route.client(functools.partial(_recording, load, seen))
        for text, prompt in texts:
            route.generation.follow(client, text, prompt)
            for file, own in seen.items():
                feeds[file].append(Spool(own[index] for index in spread(len(own), _STEPS_RECORDED)))
                own.clear()
    return {file: Spool(itertools.chain(*own)) for file, own in feeds.items()}


def _recording(load: Callable[[str], Run], seen: Mapping[str, list[Feed]], file: str) -> Run:
    run = load(file)

    def record(feed: Feed) -> dict[str, Any]:
        seen.get(file, []).append(feed)
        return run(feed)

    return record
