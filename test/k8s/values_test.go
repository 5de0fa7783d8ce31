//go:build e2e

package k8s

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

func render(values string) (string, error) {
	return try(nil, "helm", "template", "../../deploy/k8s/chart", "--set", values)
}

func TestTheChartRefusesBadValues(t *testing.T) {
	for values, complaint := range map[string]string{
		"kubeletDirectory=/x":                           "kubeletDirectory",
		"kubeletDir=var/lib/kubelet":                    "/kubeletDir",
		"dataDir=/srv/data/":                            "/dataDir",
		"disks.fast=/":                                  "/disks/fast",
		"peers.port=0":                                  "/peers/port",
		"storageClasses.x.parameters.mode=777":          "want string",
		"plugins.configMap=a,plugins.hostDir=/b":        "not both",
		"plugins.configMap=a,plugins.useHostTools=true": "needs plugins.hostDir",
		"allowPaths={/etc}":                             "name a directory further down",
	} {
		if _, err := render(values); err == nil || !strings.Contains(strings.SplitN(err.Error(), "\n", 2)[1], complaint) {
			t.Errorf("%s gave %v, want %q", values, err, complaint)
		}
	}
}

func TestBidirectionalMountsAreNeverNested(t *testing.T) {
	rendered, err := render("allowPaths={/srv,/srv2},disks.a=/srv/a,disks.b=/srv2,dataDir=/srv/a/data")
	must(t, err)
	var got []string
	for _, match := range regexp.MustCompile(`mountPath: "(.*)", mountPropagation: Bidirectional`).FindAllStringSubmatch(rendered, -1) {
		got = append(got, match[1])
	}
	if want := []string{"/srv", "/srv2", "/var/lib/kubelet/plugins", "/var/lib/kubelet/pods"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOptionalObjectsFollowTheirValues(t *testing.T) {
	kinds := regexp.MustCompile(`(?m)^kind: (PodDisruptionBudget|PodMonitor|ResourceQuota)$|\w+DuringScheduling`)
	for values, want := range map[string]string{
		"logLevel=info":       "kind: ResourceQuota",
		"priorityQuota=false": "",
		"node.priorityClassName=,controller.priorityClassName=high":                                        "",
		"priorityQuota=false,podMonitor.enabled=true,podMonitor.labels.release=x":                          "kind: PodMonitor",
		"priorityQuota=false,controller.replicas=2":                                                        "kind: PodDisruptionBudget preferredDuringScheduling",
		"priorityQuota=false,controller.replicas=2,controller.spread=required,controller.maxUnavailable=0": "requiredDuringScheduling",
		// An upgrade with --reuse-values lacks the values that the release did not have.
		"priorityQuota=null,podMonitor=null,controller.spread=null,controller.maxUnavailable=null,controller.replicas=2": "",
	} {
		rendered, err := render(values)
		must(t, err)
		if got := strings.Join(kinds.FindAllString(rendered, -1), " "); got != want {
			t.Errorf("%s gave %q, want %q", values, got, want)
		}
	}
}
