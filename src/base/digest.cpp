#include "base/digest.h"

#include <openssl/evp.h>

#include "base/error.h"

namespace runnel {
namespace {

void check_openssl_status(bool succeeded) {
    if (!succeeded) throw_error("OpenSSL could not compute a hash");
}

}  // namespace

Hasher::Hasher(Algorithm algorithm) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
    const EVP_MD* type = algorithm == Algorithm::sha1 ? EVP_sha1() : EVP_sha256();
    check_openssl_status(context_ && EVP_DigestInit_ex(context_.get(), type, nullptr) == 1);
}

Hasher& Hasher::add_bytes(std::span<const std::byte> bytes) {
    check_openssl_status(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
    return *this;
}

Sha256 Hasher::finish() {
    Sha256 digest{};
    check_openssl_status(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
    return digest;
}

Checksum compute_checksum(std::span<const std::byte> bytes) {
    const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> owner(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
    EVP_CIPHER_CTX* const context = owner.get();
    const std::array<uint8_t, 16> zeros{};
    const auto* const data = reinterpret_cast<const uint8_t*>(bytes.data());
    Checksum tag{};
    int length = 0;
    check_openssl_status(context != nullptr &&
                         EVP_EncryptInit_ex(context, EVP_aes_128_gcm(), nullptr, zeros.data(), zeros.data()) == 1 &&
                         EVP_EncryptUpdate(context, nullptr, &length, data, static_cast<int>(bytes.size())) == 1 &&
                         EVP_EncryptFinal_ex(context, tag.data(), &length) == 1 &&
                         EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, sizeof tag, tag.data()) == 1);
    return tag;
}

}  // namespace runnel
