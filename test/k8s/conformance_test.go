//go:build e2e && conformance

package k8s

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

var (
	classes = flag.String("classes", "mkdir,image,xfs", "the files of test/conformance/drivers to run the suite for")
	focus   = flag.String("focus", "", "run only the tests that match this `regexp`")
)

// suiteDir holds what "make conformance-k8s" builds, and the reports.
const suiteDir = ".cache/conformance"

// skip is a part of the suite that is left out.
type skip struct{ pattern, reason string }

func skips(t *testing.T, class string) []skip {
	list := []skip{
		{`\[Disruptive\]`, "they restart the kubelet over SSH; make e2e-k8s restarts it and reboots a node"},
		{`any volume data source`, "it needs the images of a volume populator, which cannot be pulled here"},
		{`volume-modify-stress`, "it never starts its pods, so a claim that waits for its first consumer is never bound"},
	}
	growsExt4, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
	rig.Check(t, err)
	if class == "image" && growsExt4 == 0 {
		list = append(list, skip{
			`\(default fs\).*(should resize volume when PVC is edited while pod is using it|should support expansion of pvcs created for ephemeral pvcs)`,
			"this machine lacks CAP_SYS_RESOURCE, which the growth of a mounted ext4 takes; the class xfs runs them",
		})
	}
	return list
}

// TestConformance runs Kubernetes' own External.Storage suite against the chart.
func TestConformance(t *testing.T) {
	t.Chdir("../..")
	c := startCluster(t)
	c.loadSuiteImages(t)
	c.addSnapshotAPI(t)
	follow(t, "namespace")
	follow(t, "install")
	follow(t, "inline-on")
	awaitRollout(t, c)
	for class := range strings.SplitSeq(*classes, ",") {
		t.Run(class, func(t *testing.T) { c.runSuite(t, class) })
	}
}

// loadSuiteImages makes stand-ins for the images that the suite would pull.
func (c *cluster) loadSuiteImages(t *testing.T) {
	const repository = "registry.k8s.io/e2e-test-images/"
	agnhost := shellImage(t, repository+"agnhost:2.59", `"Entrypoint": ["/agnhost"], "Cmd": ["pause"]`, filepath.Join(suiteDir, "agnhost"))
	c.load(t, [][]byte{agnhost}, map[string][]string{
		busyboxImage: {repository + "busybox:1.37.0-1", repository + "nginx:1.14-4", "registry.k8s.io/pause:3.10.1"},
		builtImage:   {repository + "jessie-dnsutils:1.7"}, // The suite wants only its GNU dd.
	})
}

func (c *cluster) runSuite(t *testing.T, class string) {
	const groups = "volumegroupsnapshot"
	var args []string
	for _, s := range skips(t, class) {
		t.Logf("skipping %s: %s", s.pattern, s.reason)
		args = append(args, "--skip="+s.pattern)
	}
	passed := c.runPart(t, class, class, append(args, "--label-filter=!Feature: containsAny "+groups))

	// A group is of one node's volumes, and its test leaves the placing of its pods to the scheduler.
	kubectl(t, "cordon", c.nodes[1].name)
	defer kubectl(t, "uncordon", c.nodes[1].name)
	passed += c.runPart(t, class, class+"-groups", append(args, "--label-filter=Feature: containsAny "+groups))
	if t.Logf("%d tests passed", passed); passed == 0 {
		t.Error("no test has run")
	}
}

// runPart runs the tests that the arguments select, and returns how many have passed.
func (c *cluster) runPart(t *testing.T, class, name string, selection []string) (passed int) {
	driver, err := filepath.Abs("test/conformance/drivers/" + class + ".yaml")
	rig.Check(t, err)
	report := filepath.Join(suiteDir, name+".json")
	rig.Check(t, os.RemoveAll(report))
	suite := exec.Command(filepath.Join(suiteDir, "ginkgo"), slices.Concat(selection, []string{
		"--procs=8", "--no-color", "--timeout=1h", "--focus=External.Storage.*(" + *focus + ")", "--output-dir=" + suiteDir, "--json-report=" + name + ".json",
		filepath.Join(suiteDir, "e2e.test"), "--", "-kubeconfig=" + os.Getenv("KUBECONFIG"), "-provider=skeleton", "-storage.testdriver=" + driver,
	})...)
	c.start(t, "conformance-"+name, suite)
	if err := suite.Wait(); err != nil {
		t.Errorf("the suite ended with %v; its log is in %s", err, c.logs)
	}

	text, err := os.ReadFile(report)
	rig.Check(t, err)
	var suites []struct {
		SpecReports []struct {
			ContainerHierarchyTexts           []string
			LeafNodeType, LeafNodeText, State string
			Failure                           struct{ Message string }
		}
	}
	rig.Check(t, json.Unmarshal(text, &suites))
	for _, spec := range suites[0].SpecReports {
		switch {
		case spec.State == "passed" && spec.LeafNodeType == "It":
			passed++
		case spec.State != "passed" && spec.State != "skipped":
			t.Errorf("%s %s: %s: %s", strings.Join(spec.ContainerHierarchyTexts, " "), spec.LeafNodeText, spec.State, spec.Failure.Message)
		}
	}
	return passed
}
