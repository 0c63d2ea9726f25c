# For a tag such as v0.2.0: builds the wheel and the image around one server, tries both, and then
# publishes the image to GitHub's registry and the wheel in a draft release.
name: Release

on:
  push:
    tags: ['v*']

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    permissions:
      contents: write
      packages: write
    defaults:
      run: {shell: bash}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          post-cleanup: none
      - name: Build the wheel
        run: ./run wheel
      - name: Check that the tag is the version of the client and the server
        run: |
          test -f dist/vecreduce-"${GITHUB_REF_NAME#v}"-*.whl
          build/release/server/bin/vecreduce-server --version | grep -Fx "vecreduce-server ${GITHUB_REF_NAME#v}"
      - name: Try the wheel on the oldest glibc that it promises
        run: |
          docker run --rm -v "$PWD/dist:/dist:ro" almalinux:8 bash -ec '
            dnf install -q -y python3.12-pip
            python3.12 -m pip install -q /dist/*.whl
            python3.12 -c "import vecreduce; assert vecreduce.local().normalize([3, 4]).norms == 5"'
      - name: Build and try the image
        run: |
          docker buildx build --load -t vecreduce --build-context server=build/release/server .
          docker run -d --name trial vecreduce
          timeout 60 bash -c 'until docker exec trial vecreduce-server --probe=127.0.0.1:50052; do sleep 1; done'
          docker rm -f trial
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker login ghcr.io -u "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker tag vecreduce "$image"
          docker push "$image"
          gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --verify-tag \
            --notes "The image is $image. CHANGELOG.md lists what changed."
