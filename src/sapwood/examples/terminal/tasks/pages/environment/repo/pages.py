def page_count(items: int, size: int) -> int:
    return items // size


def pages(items: list, size: int) -> list[list]:
    return [items[n * size : (n + 1) * size] for n in range(page_count(len(items), size))]
