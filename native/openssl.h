// The OpenSSL that is already in the Node process. Node-API does not promise one, so its functions are looked up at run
// time: with a missing or a different library the addon still loads, and lanes use node:tls.
#pragma once

#if __has_include(<openssl/ssl.h>)
#include <openssl/opensslv.h>
#endif

#if OPENSSL_VERSION_MAJOR >= 3
#define TENSORSWAP_HAS_OPENSSL
#include <dlfcn.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#define OPENSSL_FUNCTIONS(F)                                                                                          \
  F(BIO_clear_flags) F(BIO_get_data) F(BIO_meth_new) F(BIO_meth_set_ctrl) F(BIO_meth_set_read) F(BIO_meth_set_write)  \
  F(BIO_new) F(BIO_set_data) F(BIO_set_flags) F(BIO_set_init) F(ERR_clear_error) F(ERR_peek_error)                    \
  F(ERR_reason_error_string) F(OPENSSL_cleanse) F(OPENSSL_version_major) F(SSL_CTX_ctrl) F(SSL_CTX_new)               \
  F(SSL_CTX_set_ciphersuites) F(SSL_CTX_set_num_tickets) F(SSL_CTX_set_psk_client_callback)                           \
  F(SSL_CTX_set_psk_server_callback) F(SSL_do_handshake) F(SSL_free) F(SSL_get_error)                                 \
  F(SSL_get_rbio) F(SSL_new) F(SSL_read_ex) F(SSL_session_reused) F(SSL_set_accept_state) F(SSL_set_bio)              \
  F(SSL_set_connect_state) F(SSL_set_verify) F(SSL_write_ex) F(TLS_method)

namespace tensorswap {

struct OpenSsl {
#define DECLARE(name) decltype(&::name) name = Find<decltype(&::name)>(#name);
  bool isWhole = true;
  OPENSSL_FUNCTIONS(DECLARE)
#undef DECLARE

  // OpenSSL keeps its binary interface within a major version.
  bool IsUsable() const { return isWhole && OPENSSL_version_major() == OPENSSL_VERSION_MAJOR; }

 private:
  template <typename Function>
  Function Find(const char* name) {
    void* found = dlsym(RTLD_DEFAULT, name);
    isWhole &= found != nullptr;
    return reinterpret_cast<Function>(found);
  }
};

}  // namespace tensorswap

#endif
