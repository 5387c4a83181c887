#!/bin/bash
sed -i 's|split("=")|split("=", 1)|' settings.py
