"""Small seeded copies of real models, under their own libraries' trainers."""

import contextlib
import copy
import os
import random
import tempfile

import datasets
import peft
import safetensors.torch
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.support import second_device, training

LAYERS, WIDTH, STEPS = 8, 32, 3
WORDS = ["<pad>", "<unk>", "<eos>", *"abcdefghijklmnopqrstu"]
DECODER = {
    "vocab_size": len(WORDS), "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS,
    "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 2,
    "initializer_range": 0.1,
}  # fmt: skip
# The newest transformers for Python 3.10 still has the older name for this argument.
_HAS_NEW_NAME = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _HAS_NEW_NAME else "gradient_checkpointing"


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>", model_max_length=16
    )


def texts(*columns):
    rng = random.Random(0)
    return datasets.Dataset.from_dict(
        {c: [" " + " ".join(rng.sample(WORDS[3:], 4)) for _ in range(24)] for c in columns}
    )


def token_rows(**extra):
    return [{"input_ids": ids, "labels": ids, **extra} for ids in torch.randint(4, len(WORDS), (24, 6))]


def lora(*targets):
    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)


def plain_trainer(model, rows, arguments):
    return transformers.Trainer(model, transformers.TrainingArguments(**arguments), train_dataset=rows)


def dpo(use_lora, arguments):
    import trl

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))
    return trl.DPOTrainer(
        model,
        ref_model=None if use_lora else copy.deepcopy(model),
        args=trl.DPOConfig(**arguments, beta=1.0),
        train_dataset=texts("prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
        peft_config=lora("q_proj", "v_proj", "down_proj") if use_lora else None,
    )


def small_llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**DECODER, "num_hidden_layers": 2}))


def quantized_llama_with_lora(dtype=torch.float32, layers=LAYERS):
    """ZeRO-3 shards 4-bit weights only if they are stored in the model's own float type."""
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=dtype, bnb_4bit_compute_dtype=dtype
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**DECODER, "num_hidden_layers": layers}))
    model.config.use_cache = False
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        safetensors.torch.save_file(model.state_dict(), os.path.join(folder, "model.safetensors"))
        # transformers refuses a device type that it does not know, so the engine moves the model to the second device.
        device = "cpu" if training.device().type == second_device.tensors.NAME else training.device()
        model = type(model).from_pretrained(folder, quantization_config=quantization, dtype=dtype, device_map=device)
    return peft.get_peft_model(model, lora("q_proj", "v_proj", "down_proj")).train()


def grpo(use_lora, arguments):
    import trl

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    return trl.GRPOTrainer(
        small_llama(),
        reward,
        trl.GRPOConfig(**arguments, num_generations=2, max_completion_length=3, beta=0.1),
        train_dataset=texts("prompt"),
        eval_dataset=texts("prompt").select(range(4)),
        processing_class=tokenizer(),
        peft_config=lora("q_proj", "v_proj"),
    )


def kto(use_lora, arguments):
    import trl

    rows = texts("prompt", "completion").add_column("label", [True, False] * 12)
    return trl.KTOTrainer(
        small_llama(),
        args=trl.KTOConfig(**arguments, beta=1.0),
        train_dataset=rows,
        eval_dataset=rows.select(range(8)),
        processing_class=tokenizer(),
        peft_config=lora("q_proj", "v_proj"),
    )


def ranking(use_lora, arguments, cached=False):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    config = transformers.BertConfig(**DECODER, max_position_embeddings=16)
    folder = os.path.join(arguments["output_dir"], "encoder")
    config.save_pretrained(folder)  # a model's own save_pretrained writes on rank 0 alone
    weights = transformers.BertModel(config).state_dict()
    # A key's bias has no gradient but rounding noise, which can only be judged against a weight that is not zero.
    weights.update({name: torch.randn_like(value) / 10 for name, value in weights.items() if name.endswith("bias")})
    safetensors.torch.save_file(weights, os.path.join(folder, "model.safetensors"))
    tokenizer().save_pretrained(folder)
    model = st.SentenceTransformer(folder, device=str(training.device()))
    if use_lora:
        model.add_adapter(lora("query", "value"))
    loss = losses.MultipleNegativesRankingLoss(model, scale=2.0)
    if cached:
        loss = losses.CachedMultipleNegativesRankingLoss(model, scale=2.0, mini_batch_size=2)
    arguments = st.SentenceTransformerTrainingArguments(**arguments)
    return st.SentenceTransformerTrainer(model, arguments, train_dataset=texts("anchor", "positive"), loss=loss)


def cached_ranking(use_lora, arguments):
    return ranking(use_lora, arguments, cached=True)


def gpt2(use_lora, arguments):
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=16, n_embd=WIDTH, n_layer=LAYERS, n_head=2, bos_token_id=2, eos_token_id=2
    )
    model = transformers.GPT2LMHeadModel(config)
    return plain_trainer(peft.get_peft_model(model, lora("c_attn")) if use_lora else model, token_rows(), arguments)


def t5(use_lora, arguments):
    config = transformers.T5Config(
        vocab_size=len(WORDS), d_model=WIDTH, d_kv=16, d_ff=2 * WIDTH, num_layers=LAYERS, num_heads=2,
        decoder_start_token_id=0,
    )  # fmt: skip
    model = transformers.T5ForConditionalGeneration(config)
    return plain_trainer(peft.get_peft_model(model, lora("q", "v")) if use_lora else model, token_rows(), arguments)


def mixture_of_experts(use_lora, arguments):
    config = transformers.MixtralConfig(**DECODER, num_local_experts=4, num_experts_per_tok=2)
    model = transformers.MixtralForCausalLM(config)
    return plain_trainer(peft.get_peft_model(model, lora("q_proj")) if use_lora else model, token_rows(), arguments)


def frozen_vision_tower(use_lora, arguments):
    vision = transformers.CLIPVisionConfig(
        hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=LAYERS, num_attention_heads=2, image_size=4,
        patch_size=4,
    )  # fmt: skip
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**DECODER), image_token_index=3, image_seq_length=1
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.model.vision_tower.requires_grad_(False)
    rows = token_rows(pixel_values=torch.randn(3, 4, 4))
    for row in rows:
        row["input_ids"][0] = 3
    return plain_trainer(peft.get_peft_model(model, lora("gate_proj")) if use_lora else model, rows, arguments)


@contextlib.contextmanager
def trainer_for(job, use_lora, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        on_cpu = training.device().type == "cpu"
        torch.manual_seed(0)
        try:
            yield job(use_lora, {
                "output_dir": folder, "use_cpu": on_cpu, "ddp_backend": dist.get_backend(), "bf16": False,
                "max_steps": STEPS, "per_device_train_batch_size": 4, "optim": "sgd", "max_grad_norm": 0.0,
                "learning_rate": training.LEARNING_RATE, "lr_scheduler_type": "constant", "save_strategy": "no",
                "report_to": [], "disable_tqdm": True, CHECKPOINTING: False, **arguments,
            })  # fmt: skip
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            unset_hf_deepspeed_config()
            os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def train_with_trainer(job, use_lora, mode, callback=None):
    """Returns the error against plain PyTorch on the same batches, and the peak share gathered in backward."""
    config = training.make_config({"reduce_bucket_size": 20_000}, train_micro_batch_size_per_gpu="auto")
    checkpointing = {"use_reentrant": mode == "reentrant"}
    batches, meters = [], []
    arguments = {CHECKPOINTING: mode != "off", f"{CHECKPOINTING}_kwargs": checkpointing}
    with trainer_for(job, use_lora, deepspeed=config, **arguments) as trainer:
        compute_loss = trainer.compute_loss

        def recording(model, inputs, **options):
            meters.append(meters[0] if meters else training.Meter(model.module))
            batches.append(copy.deepcopy((inputs, options)))
            torch.manual_seed(len(batches))
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = recording
        if callback:
            trainer.add_callback(callback(trainer))
        trainer.train()
        engine = trainer.model_wrapped
        assert engine.zero_optimization_stage() == 3 and len(batches) == STEPS
        weights = training.weights_of(engine.module)
        share = meters[0].peak / sum(p.ds_numel for p in engine.module.parameters())
        engine.destroy()
    with trainer_for(job, use_lora) as trainer, training.torch_linear():
        start = training.trainable(trainer.model)
        if mode != "off":
            trainer.model.gradient_checkpointing_enable(checkpointing)
        _replay(trainer, batches)
        expected = training.trainable(trainer.model)
        assert training.distance(expected, start, start) > 100 * training.TOLERANCE, "too little moved to compare"
        return training.distance(expected, weights, start), share


def _replay(trainer, batches):
    optimizer = training.sgd(trainer.model.train())
    for step, (inputs, options) in enumerate(batches, start=1):
        torch.manual_seed(step)
        (trainer.compute_loss(trainer.model, inputs, **options) / dist.get_world_size()).backward()
        for parameter in trainer.model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.contiguous()  # NCCL refuses any other layout.
                dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
