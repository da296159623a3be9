LINT_VERSION := 2.15.0

# Use the golangci-lint on PATH if it is that version, and else install our own.
ifeq ($(shell golangci-lint version --short 2>/dev/null),$(LINT_VERSION))
LINTER := golangci-lint
else
LINTER := build/tools/$(LINT_VERSION)/golangci-lint
lint: $(LINTER)
endif

.PHONY: build test lint clean
.DEFAULT_GOAL := build

# `make build VERSION=v1.2.3` overrides the version that Go takes from Git.
build:
	go build -trimpath -ldflags '-s -w -X main.version=$(VERSION)' -o build/ ./cmd/tierctl

test:
	go test -race ./...

lint:
	@unformatted=$$(gofmt -l $$(go list -f '{{.Dir}}' ./...)) || exit 1; \
	if [ -n "$$unformatted" ]; then echo "Run gofmt -w on:"; echo "$$unformatted"; exit 1; fi
	go vet ./...
	$(LINTER) run ./...

build/tools/%/golangci-lint:
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$*

clean:
	rm -rf build
