//go:build e2e

package k8s

import (
	"bytes"
	_ "embed"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/template"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

//go:embed testdata/workloads.yaml
var workloadsText string

var workloads = template.Must(template.New("").Parse(workloadsText))

// object is rendered by the template that it names.
type object interface{ template() string }

type claim struct {
	Name, Class     string
	Size, Access    string // 64Mi and ReadWriteOnce unless set
	Block           bool
	Snapshot, Clone string
	Restore         string // the annotation
}

// pod has its volume at /data, or at /dev/data for block access.
type pod struct {
	Name            string
	Claim           string // its own name unless set
	Ephemeral       *claim
	Inline          string // the attributes of an inline volume
	Node, Prefer    string
	Block, ReadOnly bool
	SubPath         string
	User, FSGroup   int
}

type snapshot struct{ Name, Claim string }

type class struct {
	Name, Parameters string
	Immediate        bool
}

type attributesClass struct{ Name, Schedule string }

func (attributesClass) template() string { return "attributesClass" }
func (claim) template() string           { return "claim" }
func (pod) template() string             { return "pod" }
func (snapshot) template() string        { return "snapshot" }
func (class) template() string           { return "class" }

// space is one test's namespace.
type space struct {
	*testing.T
	cluster   *cluster
	namespace string
}

const spaceLabel = "scenario"

func (c *cluster) space(t *testing.T, namespace string) space {
	manifest := fmt.Sprintf("{apiVersion: v1, kind: Namespace, metadata: {name: %s, labels: {%s: %[1]s}}}", namespace, spaceLabel)
	_, err := try(strings.NewReader("---\n"+manifest), "kubectl", "create", "--filename=-")
	rig.Check(t, err)
	eventually(t, func() error {
		_, err := c.get("/api/v1/namespaces/" + namespace + "/serviceaccounts/default")
		return err
	})
	return space{T: t, cluster: c, namespace: namespace}
}

func (s space) kubectl(args ...string) string {
	s.Helper()
	return kubectl(s.T, append([]string{"--namespace", s.namespace}, args...)...)
}

func (s space) create(objects ...object) {
	s.Helper()
	var manifest bytes.Buffer
	for _, o := range objects {
		manifest.WriteString("---\n")
		rig.Check(s.T, workloads.ExecuteTemplate(&manifest, o.template(), o))
	}
	_, err := try(&manifest, "kubectl", "--namespace", s.namespace, "create", "--validate=strict", "--filename=-")
	rig.Check(s.T, err)
}

// start creates the objects, and waits for the pods and snapshots among them.
func (s space) start(objects ...object) {
	s.Helper()
	s.create(objects...)
	for _, o := range objects {
		switch o := o.(type) {
		case pod:
			s.awaitReady(o.Name)
		case snapshot:
			s.kubectl("wait", "--for=jsonpath={.status.readyToUse}=true", "volumesnapshot/"+o.Name, timeoutFlag)
		}
	}
}

type podState struct {
	Metadata struct{ Name, Namespace, UID string }
	Spec     struct{ NodeName string }
	Status   struct {
		PodIP             string
		Conditions        []condition
		ContainerStatuses []struct {
			ContainerID  string
			RestartCount int
		}
	}
}

type condition struct{ Type, Status string }

func (p podState) ready() bool {
	return slices.Contains(p.Status.Conditions, condition{"Ready", "True"})
}

// awaitReady waits for a pod, and returns its node.
func (s space) awaitReady(name string) (node string) {
	s.Helper()
	eventually(s.T, func() error {
		pods, err := list[podState](s.cluster, "/api/v1/namespaces/"+s.namespace+"/pods?fieldSelector=metadata.name="+name)
		if err != nil {
			return err
		}
		if len(pods) == 0 || !pods[0].ready() {
			return fmt.Errorf("pod %s is not ready: %s", name, s.events("", name))
		}
		node = pods[0].Spec.NodeName
		return nil
	})
	return node
}

// replacePods deletes pods that come back under their old names, and waits until the old ones have gone.
// The wait of kubectl 1.34 can take such a new pod for the old one, and then never ends.
func (s space) replacePods(selector string) {
	s.Helper()
	path := "/api/v1/namespaces/" + s.namespace + "/pods?labelSelector=" + selector
	old, err := list[podState](s.cluster, path)
	rig.Check(s.T, err)
	if len(old) == 0 {
		s.Fatalf("no pod has the labels %s", selector)
	}
	s.kubectl("delete", "pods", "--selector", selector, "--wait=false")
	eventually(s.T, func() error {
		pods, err := list[podState](s.cluster, path)
		if err != nil {
			return err
		}
		for _, p := range pods {
			if slices.ContainsFunc(old, func(o podState) bool { return o.Metadata.UID == p.Metadata.UID }) {
				return fmt.Errorf("the old pod %s is still there: %s", p.Metadata.Name, s.events("", p.Metadata.Name))
			}
		}
		return nil
	})
}

func (s space) events(kind, name string) string {
	selector := "involvedObject.name=" + name
	if kind != "" {
		selector += ",involvedObject.kind=" + kind
	}
	events, err := list[struct{ Message string }](s.cluster, "/api/v1/namespaces/"+s.namespace+"/events?fieldSelector="+selector)
	if err != nil {
		return err.Error()
	}
	var text strings.Builder
	for _, event := range events {
		text.WriteString("\n" + event.Message)
	}
	return text.String()
}

// awaitEvent waits until one event of an object has all the words.
func (s space) awaitEvent(kind, name string, words ...string) {
	s.Helper()
	eventually(s.T, func() error {
		events := s.events(kind, name)
		for event := range strings.Lines(events) {
			if !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(event, word) }) {
				s.Logf("%s %s: %s", kind, name, strings.TrimSpace(event))
				return nil
			}
		}
		return fmt.Errorf("no event of %s %s has %q: %s", kind, name, words, events)
	})
}

func (s space) try(pod, script string) (string, error) {
	return try(nil, "kubectl", "--namespace", s.namespace, "exec", pod, "--", "sh", "-ec", script)
}

func (s space) sh(pod, script string) string {
	s.Helper()
	out, err := s.try(pod, script)
	rig.Check(s.T, err)
	return out
}

func (s space) expect(pod, script, want string) {
	s.Helper()
	if got := s.sh(pod, script); got != want {
		s.Errorf("in pod %s, %q gave %q, want %q", pod, script, got, want)
	}
}

// expectFailure runs a script that must fail for the reason given.
func (s space) expectFailure(pod, script, reason string) {
	s.Helper()
	if out, err := s.try(pod, script); err == nil || !strings.Contains(err.Error(), reason) {
		s.Errorf("in pod %s, %q gave %q and %v, want %q", pod, script, out, err, reason)
	}
}

// Scripts that store random data, and that print its checksum.
const (
	checksum = "sha256sum </data/random"
	fill     = "dd if=/dev/urandom of=/data/random bs=1M count=8 conv=fsync; " + checksum
)

// mebibytes returns the size of a pod's volume as df shows it.
func (s space) mebibytes(pod string) int {
	s.Helper()
	size, err := strconv.Atoi(s.sh(pod, "df -Pm /data | awk 'NR == 2 { print $2 }'"))
	rig.Check(s.T, err)
	return size
}

func (s space) resize(claim, size string) {
	s.Helper()
	s.kubectl("patch", "pvc", claim, "--patch", fmt.Sprintf(`{"spec": {"resources": {"requests": {"storage": %q}}}}`, size))
}

func (s space) awaitSize(claim, size string) {
	s.Helper()
	s.kubectl("wait", "--for=jsonpath={.status.capacity.storage}="+size, "pvc/"+claim, timeoutFlag)
}
