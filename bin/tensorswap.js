#!/usr/bin/env node
const { load, storeMissingBytecode } = require('./bundle.js')

storeMissingBytecode()
load('main.cjs')
