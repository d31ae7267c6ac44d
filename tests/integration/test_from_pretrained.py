"""transformers' loader inside a `zero.Init` that it knows nothing of."""

import contextlib

import torch.distributed as dist

from tests.support.jobs import assert_like_plain, weights
from tests.support.ranks import on_ranks


@on_ranks
def test_from_pretrained_inside_the_scripts_own_block(tmp_path):
    """transformers is not told of ZeRO-3, so it builds the model on the meta device."""
    import transformers

    from tests.support.libraries import DECODER

    shape = transformers.LlamaConfig(**{**DECODER, "num_hidden_layers": 1})
    transformers.LlamaForCausalLM(shape).save_pretrained(tmp_path)  # Only rank 0 writes.
    dist.barrier()

    def program(job):
        with contextlib.nullcontext() if job.is_plain else job.init():
            model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
        engine, tokens = job.engine(model.train()), job.batch(0, 3, 6).abs().long() + 3
        job.train(engine, 1, lambda _: engine(input_ids=tokens, use_cache=False).logits.pow(2).mean())
        return dict(model.named_buffers()), weights(engine)

    assert_like_plain(program)
