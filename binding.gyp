{
  "targets": [
    {
      "target_name": "tensorswap",
      "sources": [
        "native/addon.cc",
        "native/block-reader.cc",
        "native/codec-binding.cc",
        "native/cpu-binding.cc",
        "native/cpu.cc",
        "native/crc32-binding.cc",
        "native/crc32.cc",
        "native/delta.cc",
        "native/file-turns.cc",
        "native/float-codec.cc",
        "native/floats-avx2.cc",
        "native/floats-avx512.cc",
        "native/floats-binding.cc",
        "native/floats-neon.cc",
        "native/floats.cc",
        "native/huffman.cc",
        "native/job-binding.cc",
        "native/job-queue.cc",
        "native/lane-binding.cc",
        "native/lane-handler.cc",
        "native/lane-host.cc",
        "native/lane-thread.cc",
        "native/lane.cc",
        "native/loans.cc",
        "native/mapping.cc",
        "native/object-crc.cc",
        "native/round-reader.cc",
        "native/sha256-arm.cc",
        "native/sha256-binding.cc",
        "native/sha256-extensions.cc",
        "native/sha256-scalar.cc",
        "native/sha256-vector.cc",
        "native/sha256-wide.cc",
        "native/sha256.cc",
        "native/system.cc",
        "native/tls-socket.cc"
      ],
      "include_dirs": ["<!(node -p \"require('node-addon-api').include_dir\")"],
      # A worker may be stopped inside a call. Without the last of these, the error that it cannot throw aborts the process.
      "defines": ["NAPI_VERSION=8", "NAPI_CPP_EXCEPTIONS", "NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS"],
      "cflags_cc": ["-std=c++17", "-O3", "-ffp-contract=off", "-Wall", "-Wextra"],
      "cflags_cc!": ["-fno-exceptions"],
      "xcode_settings": {
        "GCC_ENABLE_CPP_EXCEPTIONS": "YES",
        "CLANG_CXX_LANGUAGE_STANDARD": "c++17",
        "OTHER_CPLUSPLUSFLAGS": ["-ffp-contract=off"]
      }
    }
  ]
}
