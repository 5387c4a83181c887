from settings import load

assert load("a = 1\n\nb=2") == {"a": "1", "b": "2"}
assert load("key = YQ==\nquery = a=b") == {"key": "YQ==", "query": "a=b"}
print("OK")
