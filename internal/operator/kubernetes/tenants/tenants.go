// Package tenants lets those who have only a namespace's rights use what the driver keeps for their claims:
//
//   - The driver's own snapshots and the backups appear as VolumeSnapshots (snapshots.go).
//   - An annotation reverts a claim (revert.go).
//   - A new claim is told of earlier data under its name (notice.go).
//   - A claim whose pod finds no node is told which nodes cannot serve its class (pending.go).
//
// All work is keyed by a claim's NAMESPACE/NAME. A tenant can write anything into their claims and VolumeSnapshots, so
// access is decided only by what they cannot write: PersistentVolumes, VolumeSnapshotContents and the driver's records.
package tenants

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
)

// Drivers is what the operator knows of the nodes' drivers. Only methods with a context block, and all results are read-only.
type Drivers interface {
	// Volume returns nil if no node that answers has the volume. It may be deleted.
	Volume(id string) *adminpb.Volume
	// Volumes includes the deleted ones.
	Volumes() []*adminpb.Volume
	// Snapshots returns a volume's snapshots on the nodes that answer, each once.
	Snapshots(volumeID string) []*adminpb.Snapshot
	Answers(node string) bool
	AllAnswer() bool
	// Admin calls a node's peer port, which forwards nothing.
	Admin(node string) adminpb.AdminClient
	// Refusals says which nodes cannot serve a StorageClass, and why.
	Refusals(ctx context.Context, parameters map[string]string) ([]string, error)
	// Subscribe has a function called whenever a volume or its snapshots have changed.
	Subscribe(func(volumeID string)) (cancel func())
}

// Config is what Run works with.
type Config struct {
	Client     kubernetes.Interface
	Dynamic    dynamic.Interface
	DriverName string
	Drivers    Drivers
	// The informers are synced and running. Volumes has the index "handle", of this driver's volume IDs, and Pods has
	// the index "claim", of NAMESPACE/CLAIM.
	Claims, Volumes, Pods cache.SharedIndexInformer
	Events                record.EventRecorder
	Log                   hclog.Logger
}

const (
	prefix = "hostpath.csi.local/"
	// callTimeout bounds a run of calls that should be quick, so that one which hangs does not hold a worker for ever.
	callTimeout = 5 * time.Minute
)

type controller struct {
	Config
	contents, snapshots *mirror
	backups             backups

	publishing, reverting, noticing, explaining, listing *queue.Queue[string]

	// told has the last message of each kind for each claim, so that it is not sent over and over.
	told sync.Map
}

// Run works until ctx ends. It keeps nothing that it cannot find again, so it may be stopped at any step.
func Run(ctx context.Context, cfg Config) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c := &controller{Config: cfg, backups: backups{last: map[string]int64{}}}
	c.publishing = c.newQueue("show a claim's snapshots", 4, c.publish)
	c.reverting = c.newQueue("revert a claim", 0, c.revert)
	c.noticing = c.newQueue("look for a claim's earlier data", 1, c.notice)
	c.explaining = c.newQueue("find why a claim waits", 1, c.explainPending)
	c.listing = c.newQueue("list the backups", 1, c.listBackups)
	// The delay lets both objects of a snapshot arrive.
	changed := func(claim string) { c.publishing.RunAfter(claim, time.Second) }
	c.contents = &mirror{client: cfg.Dynamic.Resource(contentResource), read: c.readContent, changed: changed, log: cfg.Log}
	c.snapshots = &mirror{client: cfg.Dynamic.Resource(snapshotResource), read: readSnapshot, changed: changed, log: cfg.Log}

	for _, informer := range []cache.SharedIndexInformer{cfg.Claims, cfg.Volumes} {
		handler, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc: c.objectChanged, DeleteFunc: c.objectChanged, UpdateFunc: func(_, object any) { c.objectChanged(object) },
		})
		if err != nil {
			return err
		}
		defer func() { _ = informer.RemoveEventHandler(handler) }() // It fails only for another informer's handler.
	}
	defer cfg.Drivers.Subscribe(c.volumeChanged)()
	c.listing.Add("")

	var running sync.WaitGroup
	for _, q := range []*queue.Queue[string]{c.publishing, c.reverting, c.noticing, c.explaining, c.listing} {
		q.Start(ctx)
		running.Go(q.Wait)
	}
	running.Go(func() { c.contents.run(ctx, c.reviewAll) })
	running.Go(func() { c.snapshots.run(ctx, c.reviewAll) })
	running.Wait()
	return nil
}

func (c *controller) newQueue(job string, limit int64, run func(context.Context, string) (time.Duration, error)) *queue.Queue[string] {
	return queue.New(queue.Config[string]{
		Run: run, Limit: limit, MaxBackoff: 5 * time.Minute,
		OnFailure: func(claim string, err error, retry time.Duration) {
			c.Log.Warn("cannot "+job, "claim", claim, "error", err, "retry", retry)
		},
	})
}

func (c *controller) objectChanged(object any) {
	switch object := object.(type) {
	case cache.DeletedFinalStateUnknown:
		c.objectChanged(object.Obj)
	case *corev1.PersistentVolumeClaim:
		key := object.Namespace + "/" + object.Name
		c.publishing.Add(key)
		c.noticing.Add(key)
		c.explaining.Add(key)
		c.reverting.RunNow(key)
	case *corev1.PersistentVolume:
		if key := claimOf(object); key != "" && c.handleOf(object) != "" {
			c.publishing.Add(key)
			c.reverting.Add(key)
			c.noticing.Add(key)
		}
	}
}

func (c *controller) volumeChanged(id string) {
	for _, pv := range c.persistentVolumes(id) {
		c.publishing.Add(claimOf(pv))
	}
	v := c.Drivers.Volume(id)
	if v.GetDeleted() != 0 {
		c.noticing.Add(v.GetClaim())
	}
	if v == nil || v.GetDeleted() != 0 {
		c.publishing.Add(c.backups.claimOf(id))
	}
	if delay, isDue := c.backups.noteLast(id, v); isDue {
		c.listing.RunAfter("", delay)
	}
}

// claimOf returns the key of the claim to which a PersistentVolume is or was last bound, or nothing.
func claimOf(pv *corev1.PersistentVolume) string {
	if ref := pv.Spec.ClaimRef; ref != nil {
		return ref.Namespace + "/" + ref.Name
	}
	return ""
}

// handleOf returns the ID of a PersistentVolume's volume, or nothing if that is another driver's.
func (c *controller) handleOf(pv *corev1.PersistentVolume) string {
	if pv == nil || pv.Spec.CSI == nil || pv.Spec.CSI.Driver != c.DriverName {
		return ""
	}
	return pv.Spec.CSI.VolumeHandle
}

// isBound reports whether a claim and a PersistentVolume of this driver name each other. A tenant can name any.
func (c *controller) isBound(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) bool {
	return c.handleOf(pv) != "" && claim.Spec.VolumeName == pv.Name && claimOf(pv) == claim.Namespace+"/"+claim.Name && pv.Spec.ClaimRef.UID == claim.UID
}

// cached returns a claim and the PersistentVolume of this driver that is bound to it. Each is nil if there is none.
func (c *controller) cached(key string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	object, _, _ := c.Claims.GetStore().GetByKey(key) // An informer's store never fails.
	claim, exists := object.(*corev1.PersistentVolumeClaim)
	if !exists {
		return nil, nil
	}
	object, _, _ = c.Volumes.GetStore().GetByKey(claim.Spec.VolumeName)
	if pv, _ := object.(*corev1.PersistentVolume); c.isBound(claim, pv) {
		return claim, pv
	}
	return claim, nil
}

// podsOf returns the names of a claim's pods that have not ended.
func (c *controller) podsOf(claim *corev1.PersistentVolumeClaim) (names []string) {
	pods, _ := c.Pods.GetIndexer().ByIndex("claim", claim.Namespace+"/"+claim.Name) // It fails only without that index.
	for _, object := range pods {
		if pod := object.(*corev1.Pod); pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
			names = append(names, pod.Name)
		}
	}
	return names
}

func (c *controller) persistentVolumes(id string) (all []*corev1.PersistentVolume) {
	objects, _ := c.Volumes.GetIndexer().ByIndex("handle", id) // It fails only without that index.
	for _, object := range objects {
		all = append(all, object.(*corev1.PersistentVolume))
	}
	return all
}

// reviewAll follows a new list of backups or of objects.
func (c *controller) reviewAll() {
	for _, key := range append(c.Claims.GetStore().ListKeys(), c.contents.claims()...) {
		c.publishing.Add(key)
		c.noticing.Add(key)
	}
}
