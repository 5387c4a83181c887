def parse(version: str) -> list:
    return [part.strip() for part in version.split(".")]


def newest(versions: list[str]) -> str:
    return max(versions, key=parse)
