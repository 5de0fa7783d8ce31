// Kubernetes' own end-to-end suite and its helpers, for `make conformance-k8s`. They are in a module of their own
// because k8s.io/kubernetes can only be built with each of its staging modules pinned. It is one release ahead of the
// cluster, since the suite of 1.34 skips group snapshots for every driver but its own.
module github.com/hostpath-csi/hostpath-csi/test/conformance

go 1.26.0

tool (
	github.com/onsi/ginkgo/v2/ginkgo
	k8s.io/kubernetes/test/images/agnhost
)

require k8s.io/kubernetes v1.35.12 // indirect

require (
	github.com/Masterminds/semver/v3 v3.4.0 // indirect
	github.com/beorn7/perks v1.0.1 // indirect
	github.com/blang/semver/v4 v4.0.0 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/coreos/go-oidc v2.3.0+incompatible // indirect
	github.com/davecgh/go-spew v1.1.1 // indirect
	github.com/emicklei/go-restful/v3 v3.12.2 // indirect
	github.com/fxamacker/cbor/v2 v2.9.0 // indirect
	github.com/go-logr/logr v1.4.3 // indirect
	github.com/go-openapi/jsonpointer v0.21.0 // indirect
	github.com/go-openapi/jsonreference v0.20.2 // indirect
	github.com/go-openapi/swag v0.23.0 // indirect
	github.com/go-task/slim-sprig/v3 v3.0.0 // indirect
	github.com/google/gnostic-models v0.7.0 // indirect
	github.com/google/go-cmp v0.7.0 // indirect
	github.com/google/pprof v0.0.0-20250403155104-27863c87afa6 // indirect
	github.com/google/uuid v1.6.0 // indirect
	github.com/inconshreveable/mousetrap v1.1.0 // indirect
	github.com/ishidawataru/sctp v0.0.0-20250521072954-ae8eb7fa7995 // indirect
	github.com/josharian/intern v1.0.0 // indirect
	github.com/json-iterator/go v1.1.12 // indirect
	github.com/mailru/easyjson v0.7.7 // indirect
	github.com/modern-go/concurrent v0.0.0-20180306012644-bacd9c7ef1dd // indirect
	github.com/modern-go/reflect2 v1.0.3-0.20250322232337-35a7c28c31ee // indirect
	github.com/munnerz/goautoneg v0.0.0-20191010083416-a7dc8b61c822 // indirect
	github.com/onsi/ginkgo/v2 v2.27.2 // indirect
	github.com/pmezard/go-difflib v1.0.0 // indirect
	github.com/pquerna/cachecontrol v0.1.0 // indirect
	github.com/prometheus/client_golang v1.23.2 // indirect
	github.com/prometheus/client_model v0.6.2 // indirect
	github.com/prometheus/common v0.66.1 // indirect
	github.com/prometheus/procfs v0.16.1 // indirect
	github.com/spf13/cobra v1.10.0 // indirect
	github.com/spf13/pflag v1.0.9 // indirect
	github.com/x448/float16 v0.8.4 // indirect
	go.opentelemetry.io/otel v1.41.0 // indirect
	go.opentelemetry.io/otel/trace v1.41.0 // indirect
	go.yaml.in/yaml/v2 v2.4.3 // indirect
	go.yaml.in/yaml/v3 v3.0.4 // indirect
	golang.org/x/crypto v0.53.0 // indirect
	golang.org/x/mod v0.37.0 // indirect
	golang.org/x/net v0.56.0 // indirect
	golang.org/x/oauth2 v0.30.0 // indirect
	golang.org/x/sync v0.21.0 // indirect
	golang.org/x/sys v0.46.0 // indirect
	golang.org/x/term v0.44.0 // indirect
	golang.org/x/text v0.39.0 // indirect
	golang.org/x/time v0.9.0 // indirect
	golang.org/x/tools v0.47.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20250528174236-200df99c418a // indirect
	google.golang.org/grpc v1.72.2 // indirect
	google.golang.org/protobuf v1.36.12-0.20260120151049-f2248ac996af // indirect
	gopkg.in/evanphx/json-patch.v4 v4.13.0 // indirect
	gopkg.in/go-jose/go-jose.v2 v2.6.3 // indirect
	gopkg.in/inf.v0 v0.9.1 // indirect
	gopkg.in/yaml.v3 v3.0.1 // indirect
	k8s.io/api v0.35.12 // indirect
	k8s.io/apiextensions-apiserver v0.0.0 // indirect
	k8s.io/apimachinery v0.35.12 // indirect
	k8s.io/apiserver v0.35.12 // indirect
	k8s.io/client-go v0.35.12 // indirect
	k8s.io/component-base v0.35.12 // indirect
	k8s.io/klog/v2 v2.130.1 // indirect
	k8s.io/kube-openapi v0.0.0-20250910181357-589584f1c912 // indirect
	k8s.io/utils v0.0.0-20251002143259-bc988d571ff4 // indirect
	sigs.k8s.io/json v0.0.0-20250730193827-2d320260d730 // indirect
	sigs.k8s.io/randfill v1.0.0 // indirect
	sigs.k8s.io/structured-merge-diff/v6 v6.3.0 // indirect
	sigs.k8s.io/yaml v1.6.0 // indirect
)

replace (
	k8s.io/api => k8s.io/api v0.35.12
	k8s.io/apiextensions-apiserver => k8s.io/apiextensions-apiserver v0.35.12
	k8s.io/apimachinery => k8s.io/apimachinery v0.35.12
	k8s.io/apiserver => k8s.io/apiserver v0.35.12
	k8s.io/cli-runtime => k8s.io/cli-runtime v0.35.12
	k8s.io/client-go => k8s.io/client-go v0.35.12
	k8s.io/cloud-provider => k8s.io/cloud-provider v0.35.12
	k8s.io/cluster-bootstrap => k8s.io/cluster-bootstrap v0.35.12
	k8s.io/code-generator => k8s.io/code-generator v0.35.12
	k8s.io/component-base => k8s.io/component-base v0.35.12
	k8s.io/component-helpers => k8s.io/component-helpers v0.35.12
	k8s.io/controller-manager => k8s.io/controller-manager v0.35.12
	k8s.io/cri-api => k8s.io/cri-api v0.35.12
	k8s.io/cri-client => k8s.io/cri-client v0.35.12
	k8s.io/csi-translation-lib => k8s.io/csi-translation-lib v0.35.12
	k8s.io/dynamic-resource-allocation => k8s.io/dynamic-resource-allocation v0.35.12
	k8s.io/endpointslice => k8s.io/endpointslice v0.35.12
	k8s.io/externaljwt => k8s.io/externaljwt v0.35.12
	k8s.io/kms => k8s.io/kms v0.35.12
	k8s.io/kube-aggregator => k8s.io/kube-aggregator v0.35.12
	k8s.io/kube-controller-manager => k8s.io/kube-controller-manager v0.35.12
	k8s.io/kube-proxy => k8s.io/kube-proxy v0.35.12
	k8s.io/kube-scheduler => k8s.io/kube-scheduler v0.35.12
	k8s.io/kubectl => k8s.io/kubectl v0.35.12
	k8s.io/kubelet => k8s.io/kubelet v0.35.12
	k8s.io/metrics => k8s.io/metrics v0.35.12
	k8s.io/mount-utils => k8s.io/mount-utils v0.35.12
	k8s.io/pod-security-admission => k8s.io/pod-security-admission v0.35.12
	k8s.io/sample-apiserver => k8s.io/sample-apiserver v0.35.12
	k8s.io/sample-cli-plugin => k8s.io/sample-cli-plugin v0.35.12
	k8s.io/sample-controller => k8s.io/sample-controller v0.35.12
)
