#!/bin/bash
sed -i 's|= EMPTY|= dict(EMPTY)|' cart.py
