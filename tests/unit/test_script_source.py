"""Whether a script may call `optimizer.step()` after a first batch that went without."""

import runpy

import pytest

from zero3_ckpt._frameworks.script_source import Script

LOOP = "for index in range(1):\n    backward()\n"
MAY = [
    LOOP + "    if index % 4 == 3: optimizer.step()",
    LOOP + "    is_last = index == 3\n    if is_last: optimizer.step()",
    LOOP + "    if args.accumulates:\n        if index == 3: optimizer.step()",
    LOOP + "    if index < 3: continue\n    if args.trains: optimizer.step()",
    "def count(self): self.is_last = True\n" + LOOP + "    if self.is_last: optimizer.step()",
    "def is_last(self): pass\n" + LOOP + "    if state.is_last: optimizer.step()",
    LOOP + "    if index == 3: scheduled_optim.step_and_update_lr()",
    "import hooks\n" + LOOP + "    hook.after_batch(index)",
    LOOP + "    if index == 3: apply(model, optimizer)",
    LOOP + "    if index == 3: trainer.optimizer_step()",
    LOOP + "optimizer.step()",
    "for index in range(1): backward(); index % 2 or optimizer.step()",
    LOOP + "if args.trains: optimizer.step()",
    "def apply(): adam.step()\n" + LOOP + "    if index == 3: apply()",
    "def batch(is_last):\n    backward()\n    if is_last: optimizer.step()\nbatch(False)",
    "def batch(): backward()\nfor index in range(1):\n    batch()\n    if index == 3: optimizer.step()",
    LOOP + "    if (index + 1) % config.deepspeed_steps == 0: optimizer.step()",
    "for index in range(1):\n  if 'deepspeed':\n    backward()\n    if index == 3: optimizer.step()",
    "def end():\n    global is_last\n    is_last = True\n" + LOOP + "    if is_last: optimizer.step()",
    LOOP + "    pending.pop()\n    if not pending: optimizer.step()",
    LOOP + "    if index == 3: scheduled.step()",
    LOOP + "    if index == 3: scaler.step(optimizer)",
]
NEVER = [
    LOOP + "    average.step(model.parameters())",
    LOOP + "    if accelerator.sync_gradients:\n        if not args.uses_zero: optimizer.step()",
    LOOP + "    if not getattr(args, 'uses_zero', False): optimizer.step()",
    "def loss(step=None): return step and run(optimizer)\nfor index in range(1):\n    backward(loss())",
    LOOP,
    LOOP + "    scheduler.step()\n    optimizer.zero_grad()\n    print(optimizer.param_groups)",
    LOOP + "    if not args.uses_zero: optimizer.step()",
    LOOP + "    if accelerator.sync_gradients:\n        if not is_deepspeed(): optimizer.step()",
    "def log_step(optimizer): print(optimizer.param_groups)\n" + LOOP + "    log_step(optimizer)",
    "def unused(): optimizer.step()\n" + LOOP,
    "def train_step():\n    backward()\n    if not self.uses_deepspeed: optimizer.step()\ntrain_step()",
]


@pytest.mark.parametrize(("source", "expected"), [(source, source in MAY) for source in MAY + NEVER])
def test_the_answer(tmp_path, monkeypatch, source, expected):
    class Answer(Exception):
        pass

    ask = Script.may_step_later  # This test is on the stack too, where a call by that name would count.

    def backward(*_):
        raise Answer(ask(Script()))

    (tmp_path / "hooks.py").write_text("def after_batch(self): self.adam.step()")
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "script.py").write_text(source)
    with pytest.raises(Answer) as answer:
        runpy.run_path(str(path), {"backward": backward})
    assert answer.value.args == (expected,)


@pytest.mark.parametrize(("call", "expected"), [("clip_grad_norm_", True), ("load_clip_encoder", False)])
def test_whether_it_leaves_clipping_to_deepspeed(tmp_path, call, expected):
    (path := tmp_path / "script.py").write_text(f"script = Script()\nif not 'deepspeed': {call}()")
    assert runpy.run_path(str(path), {"Script": Script})["script"].leaves_clipping_to_deepspeed() == expected
