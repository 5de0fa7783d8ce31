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
