from cart import Cart

first, second = Cart(), Cart()
first.add("tea")
first.add("tea")
assert (first.counts, second.counts, Cart().counts) == ({"tea": 2}, {}, {})
print("OK")
