CHART := deploy/k8s/chart
MANIFESTS := deploy/k8s/manifests
SIDECARS := .cache/sidecars
NEED_HELM = scripts/need.sh conda kubernetes-helm=$(HELM_VERSION)

.PHONY: manifests lint-manifests sidecars k8s-tools e2e-k8s

manifests: ## Generate the plain Kubernetes manifests from the chart
	@$(NEED_HELM)
	scripts/manifests.sh $(MANIFESTS)

lint-manifests: ## Check the chart, and that the plain manifests match it
	@$(NEED_HELM)
	helm lint --strict --quiet $(CHART) --values deploy/k8s/examples/values.yaml
	@rm -rf .cache/manifests && scripts/manifests.sh .cache/manifests
	@diff -ru --exclude kustomization.yaml $(MANIFESTS) .cache/manifests || \
		{ echo 'The plain manifests differ from the chart: run make manifests.' >&2; exit 1; }

sidecars: $(SIDECARS)/built

# Only tests run these, and they compile much sooner without optimisation.
$(SIDECARS)/built: tools/go.mod tools/go.sum
	go build -C tools -gcflags 'all=-N -l -dwarf=false' -ldflags '-s -w' -o $(CURDIR)/$(SIDECARS)/ tool
	touch $@

k8s-tools:
	scripts/need.sh apt btrfs-progs busybox-static containerd containernetworking-plugins e2fsprogs iproute2 jq runc xfsprogs
	scripts/need.sh conda kubernetes-server=$(KUBERNETES_VERSION) kubernetes-client=$(KUBERNETES_VERSION) \
		etcd=$(ETCD_VERSION) kubernetes-helm=$(HELM_VERSION)

e2e-k8s: k8s-tools sidecars image-archive ## Test the chart on a real two-node Kubernetes cluster (root)
	go test -tags e2e -count 1 -parallel 6 -timeout 40m -v ./test/k8s
