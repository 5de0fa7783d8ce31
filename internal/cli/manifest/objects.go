package manifest

// These are the few fields of Kubernetes' API that a manifest sets. Its own types would bring their whole
// machinery into the binary, and print empty statuses.

type object[Spec volumeSpec | claimSpec] struct {
	APIVersion string   `yaml:"apiVersion"`
	Kind       string   `yaml:"kind"`
	Metadata   metadata `yaml:"metadata"`
	Spec       Spec     `yaml:"spec"`
}

type metadata struct {
	Namespace   string            `yaml:"namespace,omitempty"`
	Name        string            `yaml:"name"`
	Annotations map[string]string `yaml:"annotations,omitempty"`
}

// use is what a PersistentVolume and a claim must agree on to be bound.
type use struct {
	// It is written even if it is empty, because a claim without the field is given the default class.
	StorageClassName string   `yaml:"storageClassName"`
	AccessModes      []string `yaml:"accessModes,flow"`
	VolumeMode       string   `yaml:"volumeMode"`
}

type resources struct {
	Storage string `yaml:"storage"`
}

type volumeSpec struct {
	Use           use       `yaml:",inline"`
	Capacity      resources `yaml:"capacity"`
	ReclaimPolicy string    `yaml:"persistentVolumeReclaimPolicy"`
	ClaimRef      metadata  `yaml:"claimRef"`
	CSI           csiSource `yaml:"csi"`
	NodeAffinity  struct {
		Required struct {
			Terms []selectorTerm `yaml:"nodeSelectorTerms"`
		} `yaml:"required"`
	} `yaml:"nodeAffinity"`
}

type csiSource struct {
	Driver       string `yaml:"driver"`
	VolumeHandle string `yaml:"volumeHandle"`
	FSType       string `yaml:"fsType,omitempty"`
}

type selectorTerm struct {
	MatchExpressions []requirement `yaml:"matchExpressions"`
}

type requirement struct {
	Key      string   `yaml:"key"`
	Operator string   `yaml:"operator"`
	Values   []string `yaml:"values,flow"`
}

type claimSpec struct {
	Use       use `yaml:",inline"`
	Resources struct {
		Requests resources `yaml:"requests"`
	} `yaml:"resources"`
	VolumeName string `yaml:"volumeName"`
}
