import record
import torch
import whisper

sizes = {"n_mels": 80, "n_vocab": 51865, "n_audio_ctx": 1500, "n_text_ctx": 24}
for part in "audio", "text":
    sizes |= {f"n_{part}_state": 16, f"n_{part}_head": 2, f"n_{part}_layer": 1}
untrained = whisper.Whisper(whisper.ModelDimensions(**sizes))
torch.nn.init.normal_(untrained.decoder.positional_embedding, std=3)  # It starts uninitialized.
torch.nn.init.normal_(untrained.decoder.token_embedding.weight, std=0.5)
torch.save({"dims": sizes, "model_state_dict": untrained.state_dict()}, "untrained.pt")
audio = torch.randn(16000) / 10

model = whisper.load_model("untrained.pt")
mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(audio), device=model.device)
_, languages = model.detect_language(mel)
hook = model.decoder.register_forward_hook(lambda module, *_: record.step(module))
decoded = whisper.decode(model, mel)
hook.remove()

# Left to choose, it takes float32 on a CPU and float16 on a GPU.
segments = model.transcribe(audio, fp16=False, temperature=0, word_timestamps=True)["segments"]
record.results(
    languages=languages,
    decoded=[decoded.tokens, decoded.avg_logprob],
    tokens=[each["tokens"] for each in segments],
    times=[[word["start"], word["end"]] for each in segments for word in each["words"]],
)
