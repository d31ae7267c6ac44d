"""Programs in which rank 0 alone saves through a library. Each returns what that library loads again."""

import tempfile

import diffusers
import peft
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from tests.support import diffusion, libraries, training


def llama():
    shape = {**libraries.DECODER, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))


def tokens(job):
    return job.batch(0, 3, 6).abs().long() + 3


def trained(job, model):
    engine = job.engine(model)
    job.train(engine, 2, lambda _: engine(input_ids=tokens(job), use_cache=False).logits.pow(2).mean())
    return model


def on_rank_zero(save, load):
    if dist.get_rank() != 0:
        dist.barrier()
        return {}
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        dist.barrier()
        loaded = dict(load(folder))
    assert loaded and all(type(value) is torch.Tensor and value.numel() for value in loaded.values())
    return {name: value.cpu() for name, value in loaded.items()}


def with_torch(job):
    model = trained(job, llama())

    def load(folder):
        state = torch.load(f"{folder}/model", weights_only=True, map_location="cpu")
        assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
        return state

    return on_rank_zero(lambda folder: torch.save(model.state_dict(), f"{folder}/model"), load)


def with_safetensors(job):
    model = trained(job, llama())

    def load(folder):
        return safetensors.torch.load_file(f"{folder}/model")

    parameters = dict(model.named_parameters())
    return [
        on_rank_zero(lambda folder: safetensors.torch.save_file(parameters, f"{folder}/model"), load),
        on_rank_zero(lambda folder: safetensors.torch.save_model(model, f"{folder}/model"), load),
    ]


def with_transformers(job):
    model = trained(job, llama())
    return on_rank_zero(
        model.save_pretrained, lambda folder: transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    )


def with_peft(job):
    model = trained(job, peft.get_peft_model(llama(), libraries.lora("q_proj", "v_proj")))
    return on_rank_zero(
        model.save_pretrained,
        lambda folder: peft.get_peft_model_state_dict(
            peft.PeftModel.from_pretrained(llama(), folder, torch_device="cpu")
        ),
    )


def with_diffusers(job):
    model = diffusion.Denoiser(diffusion.sd3, use_lora=True, mode="off")
    engine = job.engine(model)
    job.train(engine, 1, lambda step: engine(*training.batch(step)))
    pipeline = diffusers.StableDiffusion3Pipeline
    return on_rank_zero(
        lambda folder: pipeline.save_lora_weights(folder, peft.get_peft_model_state_dict(model.transformer)),
        lambda folder: pipeline.lora_state_dict(folder, weight_name="pytorch_lora_weights.safetensors"),
    )


def with_sentence_transformers(job):
    import sentence_transformers as st

    with tempfile.TemporaryDirectory() as folder:
        trainer = libraries.ranking(False, {"output_dir": folder, "report_to": [], "use_cpu": True})
    model = trainer.model.eval()  # Dropout would differ between the runs.
    engine = job.engine(model)
    features = {"input_ids": tokens(job), "attention_mask": torch.ones_like(tokens(job))}
    job.train(engine, 1, lambda _: engine(dict(features))["sentence_embedding"][:, 0].pow(2).mean())
    return on_rank_zero(trainer.save_model, lambda folder: st.SentenceTransformer(folder, device="cpu").state_dict())


SAVERS = [with_torch, with_safetensors, with_transformers, with_peft, with_diffusers, with_sentence_transformers]
