EMPTY: dict[str, int] = {}


class Cart:
    def __init__(self) -> None:
        self.counts = EMPTY

    def add(self, item: str) -> None:
        self.counts[item] = self.counts.get(item, 0) + 1
