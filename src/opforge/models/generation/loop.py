"""The loop over new tokens. It gives what transformers' `_sample` gives."""

import sys
from typing import Any

import torch

from opforge.models.generation import caches
from opforge.models.generation.choice import Chooser
from opforge.models.generation.decoder import Decoder
from opforge.models.generation.graphs import Mailbox
from opforge.models.generation.request import Request
from opforge.models.generation.stopping import Stopping


def generate(
    model: Any,
    request: Request,
    decoder: Decoder,
    chooser: Chooser,
    stopping: Stopping,
    streamer: Any,
) -> Any:
    config, ids = request.config, request.ids
    as_dict = config.return_dict_in_generate
    all_scores: Any = () if as_dict and config.output_scores else None
    all_logits: Any = () if as_dict and config.output_logits else None
    shows_logits = bool(chooser.processors) or all_scores is not None or all_logits is not None
    shows_ids = bool(chooser.processors or stopping.criteria)
    mailbox = Mailbox(len(ids), decoder.device)

    logits = decoder.start(model, request)
    new: list[list[int]] = []
    while True:
        scores = logits
        if shows_logits:
            logits = logits.to(ids.device, copy=True)  # The next step may write over it.
            scores = chooser.processors(ids, logits)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
        tokens = chooser.choose(scores)
        stopping.pad(tokens)
        chooser.accept(tokens)
        if shows_ids:
            ids = torch.cat([ids, tokens[:, None].to(ids.device)], dim=1)
        mailbox.send(tokens, stopping.criteria(ids, all_scores) if stopping.criteria else None)

        # A GPU starts on the next step before the host knows that it is wanted, so it never idles.
        is_last = len(new) + 1 == stopping.most_tokens
        if mailbox.is_slow and not is_last:
            logits = decoder.step(tokens)
        chosen, stopped = mailbox.receive()
        new.append(chosen)
        if streamer is not None:
            streamer.put(torch.tensor(chosen, device="cpu"))
        if stopping.all_finished(chosen, stopped) or is_last:
            break
        if not mailbox.is_slow:
            logits = decoder.step(tokens)

    if request.cache_is_seen:  # As in the stock loop, it lacks the last token.
        caches.extend(request.cache, decoder.buffers, request.length + len(new) - 1)
    sequences = torch.cat([request.ids, torch.tensor(new, device=ids.device).T], dim=1)
    decoder.finish()
    if streamer is not None:
        streamer.end()
    if not as_dict:
        return sequences
    return sys.modules["transformers.generation.utils"].GenerateDecoderOnlyOutput(
        sequences, all_scores, all_logits, **{request.cache_name: request.cache}
    )
