# Each architecture is built and checked on its own kind of machine. A last job joins, signs and tags them.
# docs/release.md says what to set up.
name: release

on:
  workflow_dispatch:
    inputs:
      release:
        description: The release to publish. Empty for the default in constraints/.
        type: string
      force:
        description: Move release tags that exist already.
        type: boolean

permissions:
  contents: read

concurrency:
  group: release
  cancel-in-progress: false

defaults:
  run:
    shell: bash

env:
  REPOSITORY: ${{ vars.IMAGE_REPOSITORY || format('ghcr.io/{0}', github.repository) }}
  RELEASE: ${{ inputs.release }}

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - arch: amd64
            runner: ${{ vars.AMD64_RUNNER || 'ubuntu-24.04' }}
          - arch: arm64
            runner: ${{ vars.ARM64_RUNNER || 'ubuntu-24.04-arm' }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      # A build needs more room than is free, and the classic image store would need a further copy of the image.
      - name: Prepare a hosted runner
        if: runner.environment == 'github-hosted'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
          echo '{"features": {"containerd-snapshotter": true}}' | sudo tee /etc/docker/daemon.json
          sudo systemctl restart docker

      - name: Log in
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (!vars.IMAGE_REPOSITORY && github.token) || '' }}
        run: docker login "${REPOSITORY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"

      - name: Build, push by digest and check
        env:
          BUILD_ARCH: ${{ matrix.arch }}
        run: make release REPOSITORY="${REPOSITORY,,}" RELEASE="$RELEASE" ARCH="$BUILD_ARCH" ARGS=--no-tag

      - uses: actions/upload-artifact@v7
        with:
          name: parts-${{ matrix.arch }}
          path: build/release/*.part.json
          if-no-files-found: error
          overwrite: true

  join:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      packages: write
      id-token: write  # The identity that signs.
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: sigstore/cosign-installer@v4.0.0

      - uses: actions/download-artifact@v8
        with:
          pattern: parts-*
          path: parts

      - name: Log in
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (!vars.IMAGE_REPOSITORY && github.token) || '' }}
        run: docker login "${REPOSITORY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"

      - name: Join, sign and tag
        env:
          FORCE: ${{ inputs.force && '--force' || '' }}
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
          SIGN: ${{ secrets.COSIGN_PRIVATE_KEY && 'env://COSIGN_PRIVATE_KEY' || 'keyless' }}
        run: |
          make release REPOSITORY="${REPOSITORY,,}" ARGS="--join parts --sign $SIGN $FORCE"
          cat build/release/*/notes.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v7
        with:
          name: release
          path: build/release/
          overwrite: true
