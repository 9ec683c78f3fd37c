#!/usr/bin/env node
require('./bundle.js').load('main.cjs')
