# Written by `gpubake render`. Edit constraints/, not this file.
#
# sglang 0.5.21 on CUDA 13.0 (gb200). It builds without gpubake:
#
#     docker buildx build --platform linux/arm64 --tag sglang:v0.5.21-cu130-gb200 .
#
# Behind a mirror, add --secret id=mirrors,src=FILE, where FILE exports PIP_INDEX_URL and
# UV_DEFAULT_INDEX. For a private certificate, add --secret id=certificate,src=BUNDLE and export
# PIP_CERT and SSL_CERT_FILE as /run/secrets/certificate.

ARG BASE="debian:12-slim"

# The base plus Debian packages. gpubake builds this once, and then passes it in by digest.
FROM ${BASE} AS system
ARG TARGETARCH
RUN --mount=type=cache,id=gpubake-apt-${TARGETARCH},target=/var/cache/apt-mount,sharing=locked \
    --mount=type=secret,id=apt-config,target=/etc/apt/apt.conf.d/99mirror,mode=0444 \
    --mount=type=secret,id=apt-sources,target=/run/secrets/apt-sources.list,mode=0444 \
    --mount=type=secret,id=apt-auth,target=/etc/apt/auth.conf.d/mirror.conf,mode=0444 \
    --mount=type=secret,id=apt-ca,target=/run/secrets/apt-ca.crt,mode=0444 <<'EOF'
set -eu
export DEBIAN_FRONTEND=noninteractive
# Not apt's usual folders, which Debian's images empty after every install.
mkdir -p /var/cache/apt-mount/archives/partial /var/cache/apt-mount/lists/partial
apt-get -o Dir::Cache=/var/cache/apt-mount -o Dir::State::Lists=/var/cache/apt-mount/lists update \
    --error-on=any
apt-get -o Dir::Cache=/var/cache/apt-mount -o Dir::State::Lists=/var/cache/apt-mount/lists install \
    --yes --no-install-recommends -- ca-certificates curl g++ git ibverbs-providers libcurl4 \
    libgomp1 libibumad3 libibverbs1 libnuma1 librdmacm1 libssl-dev numactl patchelf procps python3 \
    python3-dev python3-venv
rm -rf /var/log/apt /var/log/dpkg.log /var/cache/ldconfig/aux-cache
EOF

# Wheels are unpacked on the build platform, so another architecture costs no emulation.
# Bytecode does not depend on the CPU, only on this being the same Python.
FROM --platform=$BUILDPLATFORM ${BASE} AS tools
ARG DEBIAN_FRONTEND="noninteractive"
RUN --mount=type=secret,id=apt-config,target=/etc/apt/apt.conf.d/99mirror,mode=0444 \
    --mount=type=secret,id=apt-sources,target=/run/secrets/apt-sources.list,mode=0444 \
    --mount=type=secret,id=apt-auth,target=/etc/apt/auth.conf.d/mirror.conf,mode=0444 \
    --mount=type=secret,id=apt-ca,target=/run/secrets/apt-ca.crt,mode=0444 \
    apt-get update --error-on=any \
    && apt-get install --yes --no-install-recommends -- patchelf python3 python3-dev python3-venv

FROM tools AS installer
ARG TARGETARCH
WORKDIR /build
COPY --chmod=755 layer.py /usr/local/bin/layer
COPY finish.py /usr/local/bin/
RUN --mount=source=${TARGETARCH}/uv.txt,target=uv.txt --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install-uv uv.txt
ENV VENV="/opt/sglang" \
    SITE_PACKAGES="/opt/sglang/lib/python3.11/site-packages" \
    TOOLKIT="/opt/sglang/lib/python3.11/site-packages/nvidia/cu13" \
    LIBRARY_FOLDERS="/opt/sglang/lib/python3.11/site-packages/nvidia/cu13/lib" \
    GLIBC="2.36"
RUN python3 -m venv --without-pip /opt/sglang

# One stage per layer, from the one that changes least to the one that changes most. `layer seal`
# adds bytecode and zeroes time stamps, so that the same wheels always give the same bytes.
FROM installer AS venv
RUN --mount=source=gpubake_caches.py,target=gpubake_caches.py \
    --mount=source=${TARGETARCH}/gpubake_caches.pth,target=gpubake_caches.pth \
    --mount=source=${TARGETARCH}/ld.so.conf,target=ld.so.conf \
    --mount=source=${TARGETARCH}/profile.sh,target=profile.sh <<'EOF'
set -eu
layer venv gpubake_caches.py gpubake_caches.pth --cache-mount /root/.cache
install -D --mode=644 ld.so.conf /out/etc/ld.so.conf.d/gpubake.conf
install -D --mode=644 profile.sh /out/etc/profile.d/gpubake.sh
layer link /usr/local/cuda /opt/sglang/lib/python3.11/site-packages/nvidia/cu13
layer link /opt/sglang/lib/python3.11/site-packages/nvidia/cu13/lib64 lib
layer link '/usr/lib/{machine}-linux-gnu/libmlx5.so' libmlx5.so.1
layer link '/usr/lib/{machine}-linux-gnu/libnccl.so' \
    /opt/sglang/lib/python3.11/site-packages/nvidia/nccl/lib/libnccl.so.2
layer seal
EOF

FROM installer AS layer-cuda
RUN --mount=source=${TARGETARCH}/cuda.txt,target=cuda.txt --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install cuda.txt && layer seal

FROM installer AS layer-cudnn-nccl
RUN --mount=source=${TARGETARCH}/cudnn-nccl.txt,target=cudnn-nccl.txt \
    --mount=type=secret,id=mirrors --mount=type=secret,id=certificate \
    layer install cudnn-nccl.txt && layer seal

FROM installer AS layer-torch
RUN --mount=source=${TARGETARCH}/torch.txt,target=torch.txt --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install torch.txt && layer seal

FROM installer AS layer-compilers
RUN --mount=source=${TARGETARCH}/compilers.txt,target=compilers.txt --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install compilers.txt && layer seal

FROM installer AS layer-numerics
RUN --mount=source=${TARGETARCH}/numerics.txt,target=numerics.txt --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install numerics.txt && layer seal

# torch-c-dlpack-ext gives up shared paths to flashinfer-python (rule build-backend-clash).
FROM installer AS layer-libraries
RUN --mount=source=${TARGETARCH}/libraries.txt,target=libraries.txt \
    --mount=source=${TARGETARCH}/torch-c-dlpack-ext.lost.json,target=torch-c-dlpack-ext.lost.json \
    --mount=type=cache,id=gpubake-uv,target=/var/cache/uv --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install libraries.txt \
    && layer give-up torch-c-dlpack-ext torch-c-dlpack-ext.lost.json \
    && layer seal

FROM installer AS layer-models
RUN --mount=source=${TARGETARCH}/models.txt,target=models.txt \
    --mount=type=cache,id=gpubake-uv,target=/var/cache/uv --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install models.txt && layer seal

FROM installer AS layer-flashinfer
RUN --mount=source=${TARGETARCH}/flashinfer.txt,target=flashinfer.txt \
    --mount=type=secret,id=mirrors --mount=type=secret,id=certificate \
    layer install flashinfer.txt && layer seal

FROM installer AS layer-kernels
RUN --mount=source=${TARGETARCH}/kernels.txt,target=kernels.txt --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install kernels.txt && layer seal

# mooncake-transfer-engine links libcudart.so.12 (rule gb200-mooncake).
# It gets a renamed copy, so that nothing else can load that CUDA major by name.
FROM installer AS layer-mooncake
RUN --mount=source=${TARGETARCH}/mooncake.txt,target=mooncake.txt \
    --mount=source=${TARGETARCH}/donor_nvidia-cuda-runtime-cu12.txt,target=donor_nvidia-cuda-runtime-cu12.txt \
    --mount=type=cache,id=gpubake-uv,target=/var/cache/uv --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install mooncake.txt \
    && layer install donor_nvidia-cuda-runtime-cu12.txt --into /tmp/donor \
    && layer privatize mooncake-transfer-engine libcudart.so.12 \
    /tmp/donor/nvidia/cuda_runtime/lib/libcudart.so.12 \
    && layer seal

FROM installer AS layer-sglang
RUN --mount=source=${TARGETARCH}/sglang.txt,target=sglang.txt \
    --mount=type=cache,id=gpubake-uv,target=/var/cache/uv --mount=type=secret,id=mirrors \
    --mount=type=secret,id=certificate \
    layer install sglang.txt && layer seal

FROM scratch AS patched
COPY --from=layer-mooncake /patched/ /

FROM installer AS metadata
RUN --mount=source=${TARGETARCH}/lock.toml,target=lock.toml \
    --mount=source=${TARGETARCH}/image.json,target=image.json \
    --mount=from=patched,source=/,target=/patched \
    install -D --mode=644 lock.toml /out/etc/gpubake/lock.toml \
    && layer describe image.json /out/etc/gpubake/image.json \
    && layer seal

# Caches that cannot tell when a source has changed get a folder for each set of wheels.
FROM system AS cache-keys
ENV TVM_FFI_CACHE_DIR="/root/.cache/tvm-ffi-c9ef3648bc7a" \
    FLASHINFER_WORKSPACE_BASE="/root/.cache/flashinfer-8fdf78c78862" \
    TILELANG_CACHE_DIR="/root/.cache/tilelang-89328234bd81" \
    TORCH_EXTENSIONS_DIR="/root/.cache/torch_extensions-71b20542c620"

# --link lets each layer outlive a change below it.
FROM cache-keys AS image
COPY --link --from=venv /out/ /
COPY --link --from=layer-cuda /out/ /
COPY --link --from=layer-cudnn-nccl /out/ /
COPY --link --from=layer-torch /out/ /
COPY --link --from=layer-compilers /out/ /
COPY --link --from=layer-numerics /out/ /
COPY --link --from=layer-libraries /out/ /
COPY --link --from=layer-models /out/ /
COPY --link --from=layer-flashinfer /out/ /
COPY --link --from=layer-kernels /out/ /
COPY --link --from=layer-mooncake /out/ /
COPY --link --from=layer-sglang /out/ /
COPY --link --from=metadata /out/ /

# The host's driver comes first on the loader's path, wherever it is mounted.
ENV VIRTUAL_ENV="/opt/sglang" \
    PATH="/opt/sglang/bin:/usr/local/cuda/bin:/usr/local/nvidia/bin:${PATH}" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/opt/sglang/lib/python3.11/site-packages/nvidia/cu13/lib64" \
    CUDA_HOME="/opt/sglang/lib/python3.11/site-packages/nvidia/cu13"

# For the NVIDIA container runtime.
ENV NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    CUDA_VERSION="13.0"

# Mount a volume at /root/.cache to keep compiled kernels between containers.
ENV CUDA_CACHE_PATH="/root/.cache/nv" \
    DG_JIT_CACHE_DIR="/root/.cache/deep_gemm" \
    SGLANG_DG_CACHE_DIR="/root/.cache/deep_gemm" \
    HF_HOME="/root/.cache/huggingface" \
    HUMMING_CACHE_DIR="/root/.cache/humming" \
    CUTE_DSL_CACHE_DIR="/root/.cache/cute_dsl" \
    FLASH_ATTENTION_CUTE_DSL_CACHE_DIR="/root/.cache/flash_attn" \
    QUACK_CACHE_DIR="/root/.cache/quack" \
    TORCHINDUCTOR_CACHE_DIR="/root/.cache/inductor" \
    TRITON_CACHE_DIR="/root/.cache/triton" \
    SGLANG_CACHE_DIR="/root/.cache/sglang" \
    SGLANG_JIT_CACHE_DIR="/root/.cache/sglang/jit" \
    SGLANG_CUTE_AOT_CACHE_DIR="/root/.cache/sglang/cute_aot"

# From [image.env].
ENV HOME="/root" \
    LNAME="root" \
    LIBRARY_PATH="/usr/local/cuda/lib64/stubs"

# Schedulers skip the entrypoint, so nothing may depend on one.
ENTRYPOINT []
CMD ["bash"]
LABEL org.opencontainers.image.title="sglang" \
      org.opencontainers.image.version="v0.5.21-cu130-gb200" \
      org.opencontainers.image.description="sglang 0.5.21 on CUDA 13.0" \
      gpubake.family="v0.5.21-cu130-gb200" \
      gpubake.cuda="13.0" \
      gpubake.venv="/opt/sglang" \
      gpubake.cache-mount="/root/.cache" \
      gpubake.lock="/etc/gpubake/lock.toml" \
      gpubake.image="/etc/gpubake/image.json"
