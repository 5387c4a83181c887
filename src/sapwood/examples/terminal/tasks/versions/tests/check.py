from versions import newest

assert newest(["1.9", "1.10"]) == "1.10"
assert newest(["2.0", "1.10.3", "10.0"]) == "10.0"
assert newest(["1.2", "1.2.1"]) == "1.2.1"
print("OK")
