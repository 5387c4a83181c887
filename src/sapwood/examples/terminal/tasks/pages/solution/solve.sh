#!/bin/bash
sed -i 's|items // size|(items + size - 1) // size|' pages.py
