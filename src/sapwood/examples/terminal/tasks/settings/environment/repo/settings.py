def load(text: str) -> dict[str, str]:
    pairs = (line.split("=") for line in text.splitlines() if line.strip())
    return {name.strip(): value.strip() for name, value in pairs}
