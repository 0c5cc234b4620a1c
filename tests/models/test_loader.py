import importlib.util
import json
import shutil
import socket
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from tests.support import checkpoints
from tests.support.oracle import Stock
from tests.support.scenes import photo
from vabs_fast import Config, InputError, Prompt, View
from vabs_fast.models.checkpoint import resolve_checkpoint
from vabs_fast.models.weights import compute_fingerprint

IMAGE = photo(160, 128)  # whole patches, so that no resizing is involved


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_loaded_model_is_used_and_not_modified(loaded, dtype):
    model, processor = checkpoints.tiny("qwen3_vl")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    scores = vabs_fast.load((model, processor), dtype=dtype).score(IMAGE, "Red?")
    assert scores == pytest.approx(loaded("qwen3_vl").score(IMAGE, "Red?"), abs=0.15 if dtype else 1e-5)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("given_as", ["directory", "peft model", "injected"])
def test_a_lora_adapter(checkpoint, loaded, stock, tmp_path, given_as):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj", "qkv"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(checkpoint("qwen3_vl")), settings)
    model.eval().save_pretrained(tmp_path)
    processor = stock("qwen3_vl").processor
    sources = {
        "directory": tmp_path,
        "peft model": (model, processor),
        "injected": (model.get_base_model(), processor),
    }
    reasoner = vabs_fast.load(sources[given_as], device="cpu", dtype="float32")
    fingerprint, scores = reasoner.backend.fingerprint, reasoner.score(IMAGE, "Red?")
    assert fingerprint == vabs_fast.load(tmp_path, device="cpu", dtype="bfloat16").backend.fingerprint
    assert fingerprint != loaded("qwen3_vl").backend.fingerprint
    assert scores == pytest.approx([Stock(model, processor).score(IMAGE, "Red?")], abs=1e-4)
    assert scores != pytest.approx(loaded("qwen3_vl").score(IMAGE, "Red?"), abs=1e-2)
    # Stored profiles are named by the fingerprint of the merged weights.
    assert fingerprint == compute_fingerprint(model.merge_and_unload().parameters())


@pytest.mark.parametrize(
    ("given_as", "dtype"), [("directory", "bfloat16"), ("peft model", "bfloat16"), ("peft model", "float32")]
)
def test_adapter_keeps_an_update_that_a_bfloat16_merge_rounds_away(
    checkpoint, tmp_path, device, given_as, dtype
):
    peft = pytest.importorskip("peft")
    base = AutoModelForImageTextToText.from_pretrained(checkpoint("smolvlm"), dtype=torch.bfloat16)
    processor, prompts = (
        AutoProcessor.from_pretrained(checkpoint("smolvlm")),
        [Prompt((f"Van {n}?",)) for n in range(32)],
    )
    base.get_decoder().layers[1].mlp.down_proj.weight.data.sign_().mul_(0.1)
    for part in (base, processor):
        part.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=r".*text_model.layers.1.mlp.down_proj")
    model = peft.get_peft_model(base, config)
    layer, states = base.get_decoder().layers[1].mlp.down_proj, []
    layer.lora_A["default"].weight.data.fill_(1 / 8)
    for value in (0, 2e-4):
        layer.lora_B["default"].weight.data.fill_(value)
        assert (layer.weight + layer.get_delta_weight("default")).bfloat16().equal(layer.weight)
        model.save_pretrained(tmp_path / "lora")
        source = tmp_path / "lora" if given_as == "directory" else (model, processor)
        backend = vabs_fast.load(source, device=device, dtype=dtype).backend
        assert "generic" not in backend.describe()
        with torch.inference_mode():
            states.append(backend.engine.prefill(prompts))
    assert not states[0].equal(states[1])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["connector", "lm_head", "embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
    ],
    ids=str,
)
def test_unmerged_adapter_matches_peft_in_float16(checkpoint, stock, tmp_path, settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": ["q_proj", "fc1", "proj"]} | settings, lora_dropout=0.5
    )
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(checkpoint("smolvlm")), config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.eval().save_pretrained(tmp_path, save_embedding_layers=False)
    reasoner, processor = vabs_fast.load(tmp_path, device="cpu", dtype="float16"), stock("smolvlm").processor
    with torch.inference_mode():
        state = reasoner.backend.engine.prefill([Prompt((View.of(IMAGE, "native"), "Red?"))])[0].float()
    assert ("generic" in reasoner.backend.describe()) == ("target_modules" in settings)
    logits = state if (head := reasoner.backend.engine.head) is None else head.float() @ state
    expected = Stock(model, processor).logits(IMAGE, "Red?")
    assert (logits - expected).abs().max() < 0.1 * (
        stock("smolvlm").logits(IMAGE, "Red?") - expected
    ).abs().max()


def test_pair_with_an_edited_buffer_runs_its_own_modules(stock):
    model, processor = checkpoints.tiny("smolvlm")
    model.get_decoder().rotary_emb.inv_freq[:2] *= 4
    with torch.inference_mode():
        (logits,) = vabs_fast.load((model, processor)).backend.engine.prefill([Prompt(("Is it a red van?",))])
    torch.testing.assert_close(logits, Stock(model, processor).logits("Is it a red van?"))


def truncate_weights(directory):
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])


def delete_weights(directory):
    tensors = {
        k: v.clone()
        for k, v in load_file(directory / "model.safetensors").items()
        if "post_layernorm" not in k
    }
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def make_text_only(directory):
    (directory / "config.json").write_text(json.dumps({"model_type": "gpt2"}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "no such directory"),
        (truncate_weights, "header"),
        (delete_weights, "lacks 2 weights"),
        (make_text_only, "GPT2Config"),
    ],
)
def test_invalid_checkpoint_gives_one_line_error_with_its_path(checkpoint, tmp_path, damage, cause):
    directory = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    damage(directory)
    with pytest.raises(InputError, match=cause) as error:
        vabs_fast.load(directory)
    assert str(directory) in str(error.value)
    assert "\n" not in str(error.value)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    """An empty hub cache in tmp_path, on a machine where no name resolves. Retrying fails the test."""
    lookups = []

    def resolve_host(host, *_, **__):
        lookups.append(host)
        if len(lookups) > 4:
            pytest.fail("it keeps trying the network")
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    huggingface_hub.close_session()
    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


def put_in_cache(directory, cache, name):
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    shutil.copytree(directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def test_a_cached_model_loads_with_an_absent_hub(checkpoint, loaded, no_network, tmp_path):
    put_in_cache(checkpoint("smolvlm"), tmp_path, "someone/tiny")
    scores = vabs_fast.load("someone/tiny", device="cpu", dtype="float32").score(IMAGE, "Red?")
    assert scores == pytest.approx(loaded("smolvlm").score(IMAGE, "Red?"))
    with pytest.raises(InputError, match="hub cannot be reached, and it is not in the cache"):
        vabs_fast.load("someone/other")


@pytest.mark.parametrize(
    ("commit", "more_files", "is_current"),
    [("0", ["README.md", "onnx/config.json"], True), ("1", [], False), ("0", ["vocab.json"], False)],
)
def test_cached_snapshot_is_used_only_if_current_and_complete(
    checkpoint, no_network, tmp_path, monkeypatch, commit, more_files, is_current
):
    put_in_cache(checkpoint("smolvlm"), tmp_path, "someone/tiny")
    files = [*(path.name for path in checkpoint("smolvlm").iterdir()), *more_files]
    info = huggingface_hub.ModelInfo(id="", sha=commit * 40, siblings=[{"rfilename": f} for f in files])
    monkeypatch.setattr("vabs_fast.models.checkpoint.model_info", lambda *_, **__: info)
    directory = tmp_path / "models--someone--tiny/snapshots" / ("0" * 40)
    assert resolve_checkpoint("someone/tiny") == (str(directory) if is_current else "someone/tiny")


@pytest.fixture
def mock_hub(checkpoint, monkeypatch, tmp_path):
    """Serve a tiny checkpoint from a local hub, which closes the connection after each response."""
    files = {path.name: path.read_bytes() for path in checkpoint("smolvlm").iterdir()}
    info = {"id": "someone/tiny", "sha": "0" * 40, "siblings": [{"rfilename": name} for name in files]}
    files["tiny"] = json.dumps(info).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            self.send_response(200 if name in files else 404)
            self.send_header("Content-Length", len(files.get(name, b"")))
            self.send_header("X-Repo-Commit", info["sha"])
            self.send_header(
                *(
                    ("ETag", sha1(files[name]).hexdigest())
                    if name in files
                    else ("X-Error-Code", "EntryNotFound")
                )
            )
            self.end_headers()
            return files.get(name, b"")

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        yield
        server.shutdown()


def test_first_download_succeeds_with_timeouts_that_overflow_the_socket_api(loaded, mock_hub, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(huggingface_hub.constants, name, 1_500_000_000)
    scores = vabs_fast.load("someone/tiny", device="cpu", dtype="float32").score(IMAGE, "Red?")
    assert scores == pytest.approx(loaded("smolvlm").score(IMAGE, "Red?"))


def test_a_cached_adapter_loads_with_an_absent_hub(checkpoint, no_network, tmp_path):
    peft = pytest.importorskip("peft")
    base = AutoModelForImageTextToText.from_pretrained(checkpoint("smolvlm"))
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    edit_json(
        tmp_path / "lora/adapter_config.json", lambda c: c.update(base_model_name_or_path="someone/tiny")
    )
    put_in_cache(checkpoint("smolvlm"), tmp_path, "someone/tiny")
    put_in_cache(tmp_path / "lora", tmp_path, "someone/lora")
    assert "someone/lora" in vabs_fast.load("someone/lora").backend.describe()


def add_remote_model(directory):
    code = {"AutoConfig": "own.Own", "AutoModel": "own.Own"}
    edit_json(directory / "config.json", lambda config: config.update(model_type="own", auto_map=code))


def add_remote_processor(directory):
    change = {"processor_class": "Own", "auto_map": {"AutoProcessor": "own.Own"}}
    edit_json(directory / "processor_config.json", lambda config: config.update(change))


def add_remote_image_processor(directory):
    """Without a processor class, transformers does not forward `trust_remote_code` to the parts."""
    (directory / "processor_config.json").unlink()
    edit_json(directory / "tokenizer_config.json", lambda config: config.pop("processor_class"))
    own = {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}
    (directory / "preprocessor_config.json").write_text(json.dumps(own))


@pytest.mark.parametrize("change", [add_remote_model, add_remote_processor, add_remote_image_processor])
def test_remote_code_is_neither_offered_nor_run(checkpoint, tmp_path, monkeypatch, change):
    directory, prompts = shutil.copytree(checkpoint("llava"), tmp_path / "Model-1B"), []
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    change(directory)
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "y")
    with pytest.raises(InputError, match=r"never run.*Model-1B-hf"):
        vabs_fast.load(directory)
    assert (prompts, (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize("architecture", ["internvl", "llava"])
@pytest.mark.parametrize("tokenizer_end", ["<|im_end|>", "<|endoftext|>"])
@pytest.mark.parametrize("generated", ["<|im_end|>", "<|endoftext|>"])
def test_a_reply_stops_at_the_configs_end_token_or_the_templates(
    tmp_path, architecture, tokenizer_end, generated
):
    model, processor = checkpoints.tiny(architecture)
    tokenizer = processor.tokenizer
    tokenizer.eos_token = tokenizer_end
    model.config.text_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    # One large feature in every hidden state makes this the only token that the model generates.
    model.get_input_embeddings().weight[:, 0] = 100
    model.get_decoder().norm.weight.fill_(1)
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(generated), 0] = 100
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    result = vabs_fast.load(tmp_path).ask(IMAGE, "What?", mode="direct", config=Config(max_new_tokens=5))
    assert (result.answer, result.answer_tokens) == ("", 0)


@pytest.mark.parametrize(
    ("stored", "requested"),
    [(torch.bfloat16, None), (torch.bfloat16, "bfloat16"), (torch.float32, "bfloat16")],
)
def test_the_generic_path_gives_stocks_bfloat16_logits_from_bfloat16_weights(tmp_path, stored, requested):
    model, processor = checkpoints.tiny("llava")
    for part in (model.to(stored), processor):
        part.save_pretrained(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.bfloat16)
    oracle, text = Stock(model, AutoProcessor.from_pretrained(tmp_path)), "red white " * 500
    reasoner = vabs_fast.load(tmp_path, device="cpu", dtype=requested)
    assert "bfloat16, generic path" in reasoner.backend.describe()
    with torch.inference_mode():  # With no image it is one forward pass, which rounds just as stock's does.
        torch.testing.assert_close(reasoner.backend.engine.prefill([Prompt((text,))])[0], oracle.logits(text))


@pytest.mark.parametrize(
    ("quantization", "package", "advice"),
    [
        ({"quant_method": "awq", "bits": 4}, "gptqmodel", "pip install gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "optimum", "install"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes", "pip install.*bitsandbytes"),
        ({"quant_method": "compressed-tensors"}, "compressed_tensors", "pip install compressed.tensors"),
        ({"quant_method": "unheard-of"}, "unheard_of", "does not know how it is quantized"),
    ],
)
def test_quantized_checkpoint_error_names_the_required_package(
    checkpoint, tmp_path, quantization, package, advice
):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    directory = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    edit_json(directory / "config.json", lambda config: config.update(quantization_config=quantization))
    with pytest.raises(InputError, match=advice) as error:
        vabs_fast.load(directory)
    assert "\n" not in str(error.value)


def test_import_error_in_forward_names_the_package():
    model, processor = checkpoints.tiny("llava")
    model.register_forward_pre_hook(lambda *_: importlib.import_module("absent_kernels"))
    with pytest.raises(InputError, match="pip install absent_kernels"):
        vabs_fast.load((model, processor))
