//go:build e2e

package k8s

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// render renders the chart for a cluster that has these APIs beside the usual ones.
func render(values string, apis ...string) (string, error) {
	args := []string{"helm", "template", "../../deploy/k8s/chart", "--set", values}
	for _, api := range apis {
		args = append(args, "--api-versions", api)
	}
	return try(nil, args...)
}

func TestTheChartRefusesBadValues(t *testing.T) {
	for values, complaint := range map[string]string{
		"kubeletDirectory=/x":                            "kubeletDirectory",
		"kubeletDir=var/lib/kubelet":                     "/kubeletDir",
		"dataDir=/srv/data/":                             "/dataDir",
		"disks.fast=/":                                   "/disks/fast",
		"peers.port=0":                                   "/peers/port",
		"storageClasses.x.parameters.mode=777":           "want string",
		"plugins.configMap=a,plugins.hostDir=/b":         "not both",
		"plugins.configMap=a,plugins.useHostTools=true":  "needs plugins.hostDir",
		"allowPaths={/etc}":                              "name a directory further down",
		"podMonitor=null":                                "missing property 'podMonitor'",
		"pool.size=100":                                  "/pool/size",
		"pool.size=0Gi":                                  "/pool/size",
		"pool.size=1Gi,pool.disk=fast":                   "add it to disks",
		"pool.size=1Gi,disks.pool=/srv/pool":             "has the name of a disk",
		"extraPools.default.size=1Gi":                    "has the name of a disk",
		"extraPools.pool.size=1Gi":                       "set pool.size",
		"extraPools.Big.size=1Gi":                        "'Big'",
		"extraPools.big.disk=default":                    "missing property 'size'",
		"reserve=0.05":                                   "/reserve",
		"keepDeleted=7days":                              "/keepDeleted",
		"keepDeleted=24":                                 "/keepDeleted",
		"pool.standbyClass=true":                         "set pool.size",
		"standbyClass=true,pool.standbyClass=true":       "set one to false",
		"syncBandwidth=50":                               "/syncBandwidth",
		"syncBandwidth=50Mbit":                           "/syncBandwidth",
		"inline.maxSize=true":                            "/inline/maxSize",
		"schedules.classes.x=often=2":                    "/schedules/classes/x",
		"schedules.classes.x=daily=0":                    "/schedules/classes/x",
		"schedules.classes.x.backups=nightly":            "/schedules/classes/x/backups",
		"schedules.classes.x.backup=daily=7":             "'backup' not allowed",
		"backups.hostDir=backups":                        "/backups/hostDir",
		"backups.repository=/r":                          "needs backups.password",
		"backups.repository=,backups.env.KEY=":           "would turn backups off",
		"backups.repository=/r,backups.existingSecret=s": "not both",
		"image.digest=latest":                            "/image/digest",
		`commonLabels.app\.kubernetes\.io/name=x`:        "/commonLabels/app.kubernetes.io~1name",
		"snapshots.groups=true":                          "needs snapshots",
	} {
		if _, err := render(values); err == nil || !strings.Contains(strings.SplitN(err.Error(), "\n", 2)[1], complaint) {
			t.Errorf("%s gave %v, want %q", values, err, complaint)
		}
	}
}

func TestDaysAndWeeksWorkInEveryDurationOfTheChart(t *testing.T) {
	rendered, err := render("keepDeleted=1w,plugins.timeout=1d,controller.capacityPollInterval=1w2d30s,schedules.enabled=true,schedules.classes.x=2d=3")
	rig.Check(t, err)
	for _, want := range []string{"--keep-deleted=1w\n", "--plugin-timeout=1d\n", "--capacity-poll-interval=168h48h30s\n", "2d=3"} {
		if !strings.Contains(rendered, want) {
			t.Errorf("the chart lacks %q", want)
		}
	}
}

func TestBidirectionalMountsAreNeverNested(t *testing.T) {
	rendered, err := render("allowPaths={/srv,/srv2},disks.a=/srv/a,disks.b=/srv2,dataDir=/srv/a/data")
	rig.Check(t, err)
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
		"node.priorityClassName=,operator.priorityClassName=,controller.priorityClassName=high":            "",
		"priorityQuota=false,podMonitor.enabled=true,podMonitor.labels.release=x":                          "kind: PodMonitor",
		"priorityQuota=false,controller.replicas=2":                                                        "kind: PodDisruptionBudget preferredDuringScheduling",
		"priorityQuota=false,controller.replicas=2,controller.spread=required,controller.maxUnavailable=0": "requiredDuringScheduling",
	} {
		rendered, err := render(values)
		rig.Check(t, err)
		if got := strings.Join(kinds.FindAllString(rendered, -1), " "); got != want {
			t.Errorf("%s gave %q, want %q", values, got, want)
		}
	}
}

func TestPoolsComeWithTheirClasses(t *testing.T) {
	parts := regexp.MustCompile(`--pool=.*|--sync-bandwidth.*|hostpath-(pool.*|standby)|disk: .*|standbys: .*|reclaimPolicy: Retain`)
	for values, want := range map[string]string{
		"pool.disk=default": "",
		"extraPools=null":   "",
		"standbyClass=true": `hostpath-standby, standbys: "1"`,
		"pool.size=100Gi":   "hostpath-pool, disk: pool, --pool=pool=100Gi:default",
		"disks.a=/a,extraPools.b.size=1.5Ti,extraPools.b.disk=a":          "hostpath-pool-b, disk: b, --pool=b=1.5Ti:a",
		"pool.size=1Gi,storageClasses.hostpath-pool.reclaimPolicy=Retain": "hostpath-pool, reclaimPolicy: Retain, disk: pool, --pool=pool=1Gi:default",
		"pool.size=1Gi,pool.standbyClass=true,syncBandwidth=50Mi":         `hostpath-pool, disk: pool, hostpath-standby, disk: pool, standbys: "1", --pool=pool=1Gi:default, --sync-bandwidth=50Mi`,
		"pool.size=1Gi,storageClasses.hostpath-pool=null":                 "--pool=pool=1Gi:default",
	} {
		rendered, err := render(values + ",storageClasses.hostpath-protected=null")
		rig.Check(t, err)
		if got := strings.Join(parts.FindAllString(rendered, -1), ", "); got != want {
			t.Errorf("%s gave %q, want %q", values, got, want)
		}
	}
}

func TestNewerObjectsNeedTheirAPIs(t *testing.T) {
	const snapshots, groups, attributes = "snapshot.storage.k8s.io/v1", "groupsnapshot.storage.k8s.io/v1", "storage.k8s.io/v1/VolumeAttributesClass"
	const withGroups, withoutGroups = "volumegroupsnapshotclasses GroupSnapshot=true VolumeGroupSnapshotClass", "GroupSnapshot=false"
	parts := regexp.MustCompile(`volumegroupsnapshotclasses|GroupSnapshot=\w+|VolumeGroupSnapshotClass|-(hourly|daily|mine)\b`)
	for _, test := range []struct {
		values string
		apis   []string
		want   string
	}{
		{"logLevel=info", nil, ""},
		{"logLevel=info", []string{snapshots, groups + "beta2"}, withoutGroups},
		{"logLevel=info", []string{snapshots, groups}, withGroups},
		{"snapshots.groups=false", []string{snapshots, groups}, withoutGroups},
		{"snapshots.enabled=false", []string{snapshots, groups}, ""},
		{"snapshots.enabled=true,snapshots.groups=true", nil, withGroups},
		{"logLevel=info", []string{attributes}, "-daily -hourly"},
		{"schedules.enabled=false", []string{attributes}, ""},
		{`schedules.enabled=true,schedules.classes.daily=null,schedules.classes.mine=1h30m=4\,weekly=2`, nil, "-hourly -mine"},
	} {
		rendered, err := render(test.values, test.apis...)
		rig.Check(t, err)
		if got := strings.Join(parts.FindAllString(rendered, -1), " "); got != test.want {
			t.Errorf("%s with %q gave %q, want %q", test.values, test.apis, got, test.want)
		}
	}
}

// objects renders the chart, and returns its objects by KIND/NAME.
func objects(t *testing.T, values ...string) map[string]any {
	t.Helper()
	rendered, err := render(strings.Join(values, ","))
	rig.Check(t, err)
	all := map[string]any{}
	for decoder := yaml.NewDecoder(strings.NewReader(rendered)); ; {
		var object any
		err := decoder.Decode(&object)
		if errors.Is(err, io.EOF) {
			return all
		}
		if rig.Check(t, err); object != nil {
			all[field(object, "kind")+"/"+strings.TrimPrefix(field(object, "metadata name"), "release-name-")] = object
		}
	}
}

// field prints what a path of keys leads to. In a list, it follows the first item.
func field(value any, path string) string {
	for key := range strings.FieldsSeq(path) {
		if items, isList := value.([]any); isList {
			value = items[0]
		}
		object, _ := value.(map[string]any)
		value = object[key]
	}
	return fmt.Sprint(value)
}

func wantFields(t *testing.T, all map[string]any, wanted map[string]string) {
	t.Helper()
	for path, want := range wanted {
		if got := field(all, path); !strings.Contains(got, want) {
			t.Errorf("%s is %s, want %s in it", path, got, want)
		}
	}
}

func TestUsualValuesReachTheirFieldsAndNoSelector(t *testing.T) {
	digest := "sha256:" + strings.Repeat("a", 64)
	const base = "controller.replicas=2,podMonitor.enabled=true,snapshots.enabled=true,schedules.enabled=true"
	values := []string{base, "commonLabels.team=storage,commonLabels.tier=all,image.digest=" + digest,
		"storageClasses.x.default=true,storageClasses.x.annotations.a=b,storageClasses.x.allowedTopologies[0].matchLabelExpressions[0].key=zone"}
	wanted := map[string]string{
		"StorageClass/x metadata annotations":                               "map[a:b storageclass.kubernetes.io/is-default-class:true]",
		"StorageClass/x allowedTopologies matchLabelExpressions key":        "zone",
		"PodTemplate/guard template spec containers image":                  digest,
		"Deployment/controller spec template spec affinity podAntiAffinity": "kubernetes.io/hostname",
		"Deployment/controller spec strategy type":                          "controller",
		"DaemonSet/node spec updateStrategy type":                           "node",
		"DaemonSet/operator spec updateStrategy type":                       "operator",
	}
	for name, kind := range map[string]string{"node": "DaemonSet", "operator": "DaemonSet", "controller": "Deployment"} {
		values = append(values, strings.ReplaceAll("@.podLabels.tier=@,@.updateStrategy.type=@,@.extraEnv[0].name=@,@.affinity.nodeAffinity.x=@", "@", name))
		pod := kind + "/" + name + " spec template "
		wanted[pod+"metadata labels"] = "team:storage tier:" + name
		wanted[pod+"spec affinity nodeAffinity x"] = name
		wanted[pod+"spec containers env"] = "map[name:" + name + "]"
		wanted[pod+"spec containers image"] = "localhost/hostpath-csi:dev@" + digest
	}
	all, plain := objects(t, values...), objects(t, base)
	for name := range all {
		wanted[name+" metadata labels"] = "team:storage tier:all"
		for _, path := range []string{" spec selector", " spec podSelector", " spec ingress"} {
			if got, want := field(all, name+path), field(plain, name+path); got != want {
				t.Errorf("%s is %s, want %s", name+path, got, want)
			}
		}
	}
	wantFields(t, all, wanted)
}

func TestThePrometheusRuleHasTheShippedAlerts(t *testing.T) {
	text, err := os.ReadFile("../../deploy/prometheus/alerts.yml")
	rig.Check(t, err)
	var alerts any
	rig.Check(t, yaml.Unmarshal(text, &alerts))
	wantFields(t, objects(t, "prometheusRule.enabled=true,prometheusRule.labels.release=stack"), map[string]string{
		"PrometheusRule/alerts spec": fmt.Sprint(alerts), "PrometheusRule/alerts metadata labels release": "stack",
	})
}

func TestARenderIsTheSameTwiceAndHasNoSecret(t *testing.T) {
	const values = "snapshots.enabled=true,schedules.enabled=true,disks.a=/a,disks.b=/b,pool.size=1Gi,controller.replicas=2"
	first, err := render(values)
	rig.Check(t, err)
	second, err := render(values)
	rig.Check(t, err)
	if first != second || strings.Contains(first, "kind: Secret") || !strings.Contains(first, "kubectl create secret generic release-name-peers") {
		t.Errorf("two renders differ, hold a secret, or do not say how to make it:\n%s", first)
	}
}

func TestTheNotesNameAProtectedClass(t *testing.T) {
	wantFields(t, objects(t, "logLevel=info"), map[string]string{"StorageClass/hostpath-protected parameters": "snapshot-schedule:hourly=24,daily=7 standbys:1"})
	for values, want := range map[string]string{
		"logLevel=info":                            "(?s)Use hostpath-protected for .*--set storageClasses.hostpath-protected.default=true",
		"storageClasses.hostpath-protected=null":   "--set storageClasses.hostpath-ext4.default=true",
		"storageClasses.hostpath-xfs.default=true": "names no class gets hostpath-xfs",
	} {
		_, notes, _ := strings.Cut(run(t, "helm", "install", "x", "../../deploy/k8s/chart", "--dry-run=client", "--set", values), "NOTES:")
		if !regexp.MustCompile(want).MatchString(notes) {
			t.Errorf("with %s, the notes are:%s", values, notes)
		}
	}
}

func TestTheChartMakesTheSecretForBackups(t *testing.T) {
	encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
	all := objects(t, "backups.repository=/a,backups.password=word,backups.env.A=x#y,backups.env.B=z")
	wantFields(t, all, map[string]string{
		"Secret/repository data":                    fmt.Sprintf("map[env:%s password:%s repository:%s]", encode("A='x#y'\nB='z'\n"), encode("word"), encode("/a")),
		"DaemonSet/node spec template spec volumes": "secretName:release-name-repository",
	})
	if other := objects(t, "backups.repository=/b,backups.password=word"); field(other, "DaemonSet/node") == field(all, "DaemonSet/node") {
		t.Error("another repository does not restart the drivers")
	}
}
