"""What a model is, for people."""

from lmkiln.checkpoint import Checkpoint


def facts(checkpoint: Checkpoint) -> dict[str, str]:
    spec = checkpoint.spec
    found = {
        "Parameters": f"{spec.num_parameters():,}",
        "Shape": f"{spec.layers} layers, width {spec.width}, {spec.heads} heads",
        "Context": f"{spec.context:,} tokens",
        "Vocabulary": f"{spec.vocab_size:,} tokens",
        "Chat template": "yes" if checkpoint.tokenizer.markers.chat_template else "no",
    }
    if result := checkpoint.manifest.result:
        found["Training"] = f"{result.tokens:,} tokens in {result.steps:,} steps, {result.seconds:.0f} s"
        if result.val_bits_per_byte is not None:
            found["Validation"] = f"{result.val_bits_per_byte:.3f} bits per byte"
        elif result.val_loss is not None:
            found["Validation"] = f"loss {result.val_loss:.3f}"
    return found


def markdown(checkpoint: Checkpoint) -> str:
    """It names no file or path of the user's, since a card is made to be published."""
    rows = "".join(f"| {name} | {value} |\n" for name, value in facts(checkpoint).items())
    return (
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [lmkiln]\n---\n\n"
        f"# A small language model\n\nExported with lmkiln.\n\n| | |\n|---|---|\n{rows}\n"
        "A model of this size can repeat its training text, and what it writes is often untrue.\n"
    )
